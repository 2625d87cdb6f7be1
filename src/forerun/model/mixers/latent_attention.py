"""Multi-head latent attention. Keys and values are expanded from one narrow latent, which is all that is cached."""

import math

import torch
from torch import Tensor

from forerun.arch.mixers.latent_attention import LatentAttentionSpec
from forerun.model.kernels.pointwise import rotate_interleaved
from forerun.model.layers import Linear, project
from forerun.model.mixers.attention import Attend, AttentionInputs, KVCache
from forerun.model.mixers.base import MixerModule
from forerun.model.norms import norm_of
from forerun.model.rope import Rotation
from forerun.model.strips import Strip, bias_of
from forerun.model.token_layout import TokenLayout


class LatentAttention(MixerModule):
    def __init__(self, spec: LatentAttentionSpec) -> None:
        super().__init__()
        self.spec = spec
        self.query_rank = spec.query_rank
        self.kv_rank = spec.kv_rank
        self.head_dim = spec.head_dim
        self.rope_dim = spec.rope.channels
        self.unrotated_dim = spec.head_dim - spec.rope.channels
        self.value_dim = spec.value_dim
        self.query_scale = spec.score_scale
        if spec.query_rank:
            self.q_a_proj = Linear(spec.hidden, spec.query_rank, bias=False)
            self.q_a_layernorm = norm_of(spec.norm, spec.query_rank)
            self.q_b_proj = Linear(spec.query_rank, spec.heads * spec.head_dim, bias=False)
        else:
            self.q_proj = Linear(spec.hidden, spec.heads * spec.head_dim, bias=False)
        self.kv_a_proj_with_mqa = Linear(spec.hidden, spec.kv_rank + self.rope_dim, bias=False)
        self.kv_a_layernorm = norm_of(spec.norm, spec.kv_rank)
        self.kv_b_proj = Linear(spec.kv_rank, spec.heads * (self.unrotated_dim + spec.value_dim), bias=False)
        self.o_proj = Linear(spec.heads * spec.value_dim, spec.hidden, bias=False)
        self.attend = Attend()

    def inputs(self, tokens: TokenLayout) -> AttentionInputs:
        spec = self.spec
        return AttentionInputs(tokens.rotation(spec.rope), tokens.mask(spec.window, spec.attention_heads))

    def new_cache(self, capacity_tokens: int) -> KVCache:
        return KVCache(capacity_tokens)

    def forward(self, x_btd: Tensor, inputs: AttentionInputs, cache: KVCache | None = None) -> Tensor:
        # In two steps, so that without gradients the queries, keys and values are freed before the last product.
        y: Tensor = self.o_proj(self._attended(x_btd, inputs, cache).flatten(2))
        return y

    def _attended(self, x_btd: Tensor, inputs: AttentionInputs, cache: KVCache | None) -> Tensor:
        assert inputs.rotation is not None
        q, compressed = project(x_btd, self.q_a_proj if self.query_rank else self.q_proj, self.kv_a_proj_with_mqa)
        q_bthd = self._queries(q, inputs.rotation)
        latent_btr, rotary_key = compressed.split([self.kv_rank, self.rope_dim], dim=2)
        latent_btr = self.kv_a_layernorm(latent_btr)
        rotary_key_bt1d = rotate_interleaved(rotary_key[:, :, None], *inputs.rotation)
        if cache is not None:
            latent_btr, rotary_key_bt1d = cache.extend(latent_btr, rotary_key_bt1d)
            # A layer with an adapter or quantized weights has no plain matrix to multiply the queries by.
            if x_btd.shape[1] == 1 and isinstance(inputs.mask, list) and type(self.kv_b_proj) is Linear:
                return self._decoded(q_bthd[:, 0], latent_btr, rotary_key_bt1d[:, :, 0], inputs.mask[0])[:, None]
        k_bthd, v_bthd = self._keys_and_values(latent_btr, rotary_key_bt1d)
        attended_bthd: Tensor = self.attend(q_bthd, k_bthd, v_bthd, inputs.mask, None)
        return attended_bthd

    def _queries(self, projected_btc: Tensor, rotation: Rotation) -> Tensor:
        q = self.q_a_layernorm(projected_btc) if self.query_rank else projected_btc
        if self.query_scale != 1:
            q = q * self.query_scale
        if self.query_rank:
            q = self.q_b_proj(q)
        return rotate_interleaved(q.unflatten(2, (-1, self.head_dim)), *rotation)

    def _keys_and_values(self, latent_btr: Tensor, rotary_key_bt1d: Tensor) -> tuple[Tensor, Tensor]:
        expanded = self.kv_b_proj(latent_btr).unflatten(2, (-1, self.unrotated_dim + self.value_dim))
        unrotated, v_bthd = expanded.split([self.unrotated_dim, self.value_dim], dim=3)
        k_bthd = torch.cat((unrotated, rotary_key_bt1d.expand(-1, -1, expanded.shape[2], -1)), dim=3)
        # A view of the values would keep the unrotated keys in memory twice.
        return k_bthd, v_bthd.contiguous()

    def _decoded(self, q_bhd: Tensor, latent_btr: Tensor, rotary_key_btd: Tensor, strip: Strip) -> Tensor:
        """For one new token. `kv_b_proj` is applied to its queries and its output instead of to the whole cache."""
        by_head = self.kv_b_proj.weight.to(q_bhd.dtype).unflatten(0, (q_bhd.shape[1], -1))
        to_keys_hdr, to_values_hdr = by_head.split([self.unrotated_dim, self.value_dim], dim=1)
        unrotated, rotated = q_bhd.split([self.unrotated_dim, self.rope_dim], dim=2)
        seen_btr = latent_btr[:, strip.keys].float()
        scores_bht = torch.einsum("bhd,hdr->bhr", unrotated, to_keys_hdr).float() @ seen_btr.mT
        scores_bht += rotated.float() @ rotary_key_btd[:, strip.keys].float().mT
        probabilities_bht = (scores_bht / math.sqrt(self.head_dim) + bias_of(strip)[:, 0]).softmax(2)
        return torch.einsum("bhr,hdr->bhd", (probabilities_bht @ seen_btr).to(q_bhd.dtype), to_values_hdr)


MODULE = LatentAttention
