"""The decoder, free of parallelism. Modules have transformers' names, so import and export rename almost nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forerun.job.shape import Shape
from forerun.model.attention import Attention, KVCache
from forerun.model.kernels.matmul import linear
from forerun.model.layers import Embedding, FeedForward, Linear
from forerun.model.masks import Mask, MaskBuilder, strip_mask
from forerun.model.moe import ExpertLoad, MixtureOfExperts
from forerun.model.norms import norm_of
from forerun.model.rope import Rotation, rotation_at
from forerun.model.visibility import visibility_of

# Maps the final hidden states and the head's weight to logits, or directly to a loss.
Readout = Callable[[Tensor, Tensor], Tensor]


class Output(NamedTuple):
    value: Tensor
    loads: dict[int, ExpertLoad]  # by layer


def _gelu_tanh(x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")


def stream_dtype(compute_dtype: torch.dtype) -> torch.dtype:
    """The residual stream's type. It grows past FP16's range in some pretrained models, such as Gemma 3."""
    return torch.float32 if compute_dtype == torch.float16 else compute_dtype


def _through(norm: nn.Module | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def _added(stream: Tensor, norm: nn.Module | None, y: Tensor) -> Tensor:
    """The norm computes in the stream's type, since its gain alone can overflow FP16."""
    return stream + (y if norm is None else norm(y.to(stream.dtype)))


class Block(nn.Module):
    """As in Llama, `post_attention_layernorm` is the norm on the input of the feed-forward layer."""

    def __init__(self, shape: Shape, layer: int, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype
        moe = shape.moe_of(layer)
        activation = _gelu_tanh if shape.activation == "gelu_tanh" else nn.functional.silu
        self.input_layernorm = norm_of(shape, shape.hidden) if shape.has_pre_norms else None
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = norm_of(shape, shape.hidden) if shape.has_pre_norms else None
        self.attention_output_norm = norm_of(shape, shape.hidden) if shape.has_post_norms else None
        self.mlp_output_norm = norm_of(shape, shape.hidden) if shape.has_post_norms else None
        self.mlp = (
            MixtureOfExperts(shape.hidden, moe) if moe else FeedForward(shape.hidden, shape.ffn_hidden, activation)
        )

    def forward(
        self, x: Tensor, rotation: Rotation | None, mask: Mask, counted_bt: Tensor, cache: KVCache | None
    ) -> tuple[Tensor, ExpertLoad | None, Tensor]:
        """The last result is the residual stream after attention, which only the compiler needs.

        As an output it is stored once. Otherwise each backward kernel would read both of its terms and add them again.
        """
        x = self.add_attention(x, rotation, mask, cache)
        y, load = self.add_feed_forward(x, counted_bt)
        return y, load, x.detach()

    def add_attention(self, x: Tensor, rotation: Rotation | None, mask: Mask, cache: KVCache | None) -> Tensor:
        attended = self.self_attn(self.attention_input(x), rotation, mask, cache)
        return _added(x, self.attention_output_norm, attended)

    def add_feed_forward(self, x: Tensor, counted_bt: Tensor | None = None) -> tuple[Tensor, ExpertLoad | None]:
        """Only experts need `counted_bt`."""
        normed = self.feed_forward_input(x)
        y, load = self.mlp(normed, counted_bt) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(normed), None)
        return _added(x, self.mlp_output_norm, y), load

    def attention_input(self, x: Tensor) -> Tensor:
        return _through(self.input_layernorm, x).to(self.compute_dtype)

    def feed_forward_input(self, x: Tensor) -> Tensor:
        return _through(self.post_attention_layernorm, x).to(self.compute_dtype)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape, self.compute_dtype = shape, compute_dtype
        self.embed_tokens = Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleDict({str(layer): Block(shape, layer, compute_dtype) for layer in range(shape.layers)})
        self.norm = norm_of(shape, shape.hidden)
        # A tied head has no module, so no way of building the model can untie it.
        self.lm_head = None if shape.tied else Linear(shape.hidden, shape.vocab, bias=False)

    def forward(
        self, tokens_bt: Tensor, positions_bt: Tensor | None = None, *, readout: Readout = linear, **options: Any
    ) -> Output:
        """`options` are those of `run_layers`."""
        x, loads = self.run_layers(self.embed(tokens_bt), tokens_bt, positions_bt, **options)
        return Output(self.read_out(x, readout), loads)

    def embed(self, tokens_bt: Tensor) -> Tensor:
        x: Tensor = self.embed_tokens(tokens_bt)
        if self.shape.scale_embeddings:
            x = x.float() * math.sqrt(self.shape.hidden)
        return x.to(stream_dtype(self.compute_dtype))

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def read_out(self, x: Tensor, readout: Readout) -> Tensor:
        return readout(self.norm(x).to(self.compute_dtype), self.head_weight)

    def run_layers(
        self,
        x: Tensor,
        tokens_bt: Tensor,
        positions_bt: Tensor | None,
        counted_bt: Tensor | None = None,
        caches: Sequence[KVCache] | None = None,
        build_mask: MaskBuilder = strip_mask,
        subtree_ends_bt: Tensor | None = None,
    ) -> Output:
        """A token attends to as many earlier tokens as its position, so position 0 starts a new document.

        Without positions, each sequence is one document. `counted_bt` excludes padding from the expert load.
        `subtree_ends_bt` is for rows in which sequences share a prefix: see `visibility`.
        """
        length, cached = tokens_bt.shape[1], caches[0].length if caches else 0
        plain_causal = positions_bt is None and not cached
        if positions_bt is None:  # broadcast over the batch
            positions_bt = torch.arange(cached, cached + length, device=tokens_bt.device)[None]
        if counted_bt is None:
            counted_bt = torch.ones_like(tokens_bt, dtype=torch.bool)
        masks: dict[int, Mask] = {}
        for window in {self.shape.window_of(int(layer)) for layer in self.layers}:
            if plain_causal and not 0 < window < length:
                masks[window] = None
                continue
            visibility = visibility_of(positions_bt.expand_as(tokens_bt), window, cached, subtree_ends_bt, counted_bt)
            masks[window] = build_mask(visibility, self.compute_dtype)
        ropes, loads = {layer: self.shape.rope_of(int(layer)) for layer in self.layers}, {}
        rotations = {rope: rotation_at(rope, positions_bt) if rope else None for rope in set(ropes.values())}
        for layer, block in self.layers.items():
            cache = caches[int(layer)] if caches else None
            x, load, _ = block(x, rotations[ropes[layer]], masks[self.shape.window_of(int(layer))], counted_bt, cache)
            if load is not None:
                loads[int(layer)] = load
        return Output(x, loads)


def empty_decoder(shape: Shape, device: torch.device, compute_dtype: torch.dtype = torch.float32) -> Decoder:
    with device:
        return Decoder(shape, compute_dtype)
