"""Grouped-query attention with rotary positions."""

import math

import torch
from torch import Tensor, nn

from forerun.job.shape import Shape
from forerun.model.kernels.pointwise import rotate
from forerun.model.layers import Linear, project
from forerun.model.masks import Mask, attend
from forerun.model.norms import norm_of
from forerun.model.rope import Rotation


class KVCache:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.length = 0
        self._stored: Tensor | None = None

    def extend(self, k_bthd: Tensor, v_bthd: Tensor) -> tuple[Tensor, Tensor]:
        if self._stored is None:
            self._stored = k_bthd.new_empty(2, len(k_bthd), self.capacity_tokens, *k_bthd.shape[2:])
        start, self.length = self.length, self.length + k_bthd.shape[1]
        self._stored[:, :, start : self.length] = torch.stack((k_bthd, v_bthd))
        return self._stored[0, :, : self.length], self._stored[1, :, : self.length]


class Attend(nn.Module):
    def forward(self, q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, mask: Mask) -> Tensor:
        return attend(q_bthd, k_bthd, v_bthd, mask)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = Linear(shape.hidden, shape.heads * shape.head_dim, bias=shape.qkv_bias)
        self.k_proj = Linear(shape.hidden, shape.kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.v_proj = Linear(shape.hidden, shape.kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.o_proj = Linear(shape.heads * shape.head_dim, shape.hidden, bias=False)
        self.norms_across_heads = bool(shape.qk_norm_across_heads)
        q_heads, k_heads = (shape.heads, shape.kv_heads) if self.norms_across_heads else (1, 1)
        self.q_norm = norm_of(shape, q_heads * shape.head_dim) if shape.qk_norm else nn.Identity()
        self.k_norm = norm_of(shape, k_heads * shape.head_dim) if shape.qk_norm else nn.Identity()
        # Every attention kernel divides the scores by the root of head_dim, so the queries carry the difference.
        self.query_scale = math.sqrt(shape.head_dim / (shape.query_pre_attn_scalar or shape.head_dim))
        self.attend = Attend()

    def _normed(self, norm: nn.Module, x_bthd: Tensor) -> Tensor:
        normed: Tensor = norm(x_bthd.flatten(2)).view_as(x_bthd) if self.norms_across_heads else norm(x_bthd)
        return normed

    def forward(self, x_btd: Tensor, rotation: Rotation | None, mask: Mask, cache: KVCache | None = None) -> Tensor:
        # In two steps, so that without gradients the queries, keys and values are freed before the last product.
        y: Tensor = self.o_proj(self._attended(x_btd, rotation, mask, cache).flatten(2))
        return y

    def _attended(self, x_btd: Tensor, rotation: Rotation | None, mask: Mask, cache: KVCache | None) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in project(x_btd, self.q_proj, self.k_proj, self.v_proj))
        q = self._normed(self.q_norm, q)
        q = q if rotation is None else rotate(q, *rotation)
        k = self._normed(self.k_norm, k)
        k = k if rotation is None else rotate(k, *rotation)
        if self.query_scale != 1:
            q = q * self.query_scale
        if cache is not None:
            k, v = cache.extend(k, v)
        attended_bthd: Tensor = self.attend(q, k, v, mask)
        return attended_bthd
