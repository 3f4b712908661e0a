"""The Reformer's LSH self-attention (Kitaev et al., arXiv:2001.04451) on `sparse_attention`."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.layers._sets import checked_offsets, equal_offsets
from stratformer.layers.lsh_chunks import LARGEST_AUTOMATIC_FACTOR, MOST_BUCKETS, lsh_chunks
from stratformer.ops.attention.function import sparse_attention
from stratformer.ops.attention.masks import as_bool
from stratformer.structures.pattern import AttentionPattern


class LSHSelfAttention(nn.Module):
    """Self-attention among tokens whose queries hash alike, for any batch size and length.

    After `dim`, the arguments are those of trax's layer, in its order. Training draws new rotations at every call;
    evaluation uses the buffer `rotations`, which is saved with the weights. All sets of a call share them.

    Args:
        dim: channels of the input and the output.
        n_heads, d_qk, d_v: number of heads, width of their shared queries and keys, and width of their values.
        causal: a token sees only earlier ones.
        chunk_len, n_chunks_before, n_chunks_after: the window of keys, in sorted order.
        n_hashes: rounds of hashing, joined by their log-sum-exp.
        n_buckets: an even number, a list of even factors, or None for about two buckets per chunk of each set.
        mode: "train" follows `train()` and `eval()`; "eval" always behaves as in evaluation.
        attention_dropout: share of the attention weights dropped in training.
        output_dropout: share of the output channels dropped in training, the same ones for all tokens.
        bias: whether the three projections have a bias.
        backend: a backend of `sparse_attention`.
        share_qk, masked, predict_mem_len, predict_drop_len, max_length_for_buckets, n_parallel_heads,
            use_python_loop, use_reference_code: accepted and without effect. A mask is used whenever one is given.
    """

    rotations: Tensor  # [factors, n_heads, n_hashes, d_qk, half of the largest factor]

    def __init__(
        self,
        dim: int,
        n_heads: int = 2,
        d_qk: int = 64,
        d_v: int = 64,
        share_qk: object = "unused",
        causal: bool = False,
        masked: bool = False,
        chunk_len: int = 128,
        n_chunks_before: int = 1,
        n_chunks_after: int = 0,
        n_hashes: int = 1,
        n_buckets: int | Sequence[int] | None = None,
        mode: str = "train",
        predict_mem_len: int = 2048,
        predict_drop_len: int = 256,
        attention_dropout: float = 0.0,
        output_dropout: float = 0.0,
        max_length_for_buckets: int | None = None,
        bias: bool = False,
        n_parallel_heads: int = 1,
        use_python_loop: bool = False,
        use_reference_code: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        _require_at_least(1, dim=dim, n_heads=n_heads, d_qk=d_qk, d_v=d_v, chunk_len=chunk_len, n_hashes=n_hashes)
        _require_at_least(0, n_chunks_before=n_chunks_before, n_chunks_after=n_chunks_after)
        if mode not in ("train", "eval"):
            raise InputError(f"mode must be 'train' or 'eval', but is {mode!r}. There is no cached decoding.")
        if not (0 <= attention_dropout < 1 and 0 <= output_dropout < 1):
            raise InputError(f"Dropout must be at least 0 and below 1, but is {attention_dropout}, {output_dropout}.")
        self.dim, self.n_heads, self.d_qk, self.d_v, self.n_hashes = dim, n_heads, d_qk, d_v, n_hashes
        self.chunk_len, self.n_chunks_before, self.n_chunks_after = chunk_len, n_chunks_before, n_chunks_after
        self.causal, self.mode, self.backend = causal, mode, backend
        self.attention_dropout, self.output_dropout = attention_dropout, output_dropout
        self.factors = _bucket_factors(n_buckets)

        self.to_qk = nn.Linear(dim, n_heads * d_qk, bias=bias)
        self.to_v = nn.Linear(dim, n_heads * d_v, bias=bias)
        self.to_out = nn.Linear(n_heads * d_v, dim, bias=bias)
        for projection in (self.to_qk, self.to_v, self.to_out):
            nn.init.xavier_uniform_(projection.weight)
        largest = self.factors or [LARGEST_AUTOMATIC_FACTOR] * 2
        self.register_buffer("rotations", torch.randn(len(largest), n_heads, n_hashes, d_qk, max(largest) // 2))

    def forward(self, x: Tensor, mask: Tensor | None = None, *, offsets: Tensor | None = None) -> Tensor:
        """`x` is [B, L, dim], or packed sets [N, dim] with `offsets` [B + 1]; the result has the same shape.

        `mask` is [B, L] or [N]: nonzero marks a real token. Other tokens are not seen and give zeros.
        """
        if x.ndim != (3 if offsets is None else 2) or x.shape[-1] != self.dim:
            raise InputError(
                f"x must be [batch, length, {self.dim}], or [rows, {self.dim}] with offsets, but is {list(x.shape)}."
            )
        if mask is not None and mask.shape != x.shape[:-1]:
            raise InputError(f"mask must have one entry per token, {list(x.shape[:-1])}, but is {list(mask.shape)}.")
        if offsets is None:
            offsets = equal_offsets(x.shape[0], x.shape[1], x.device)
        else:
            offsets = checked_offsets(offsets, x, "offsets")
        rows = x.flatten(0, -2)
        real = rows.new_ones(rows.shape[0], dtype=torch.bool) if mask is None else as_bool(mask).flatten()
        training = self.training and self.mode == "train"

        # Padding may hold anything, and a weight of zero does not cancel a NaN.
        out = self.to_out(self._attend(rows.masked_fill(~real[:, None], 0), offsets, real, training).flatten(1))
        if training and self.output_dropout > 0:
            out = out * F.dropout(out.new_ones(self.dim), self.output_dropout)
        return out.masked_fill(~real[:, None], 0).reshape(x.shape)

    def _attend(self, x: Tensor, offsets: Tensor, real: Tensor, training: bool) -> Tensor:
        """[N, dim] -> [N, n_heads, d_v]. Each head sorts in its own way, so heads become rows of a one-headed op."""
        q = self.to_qk(x).unflatten(1, (self.n_heads, self.d_qk))
        v = self.to_v(x).unflatten(1, (self.n_heads, self.d_v))
        if x.shape[0] == 0:
            return v
        k = F.rms_norm(q.to(torch.promote_types(q.dtype, torch.float32)), (self.d_qk,), eps=1e-6).to(q.dtype)
        pattern, visible = self._chunks(q.detach(), offsets, real, training)
        out, lse = sparse_attention(
            q.expand(self.n_hashes, -1, -1, -1).reshape(-1, 1, self.d_qk),
            k.reshape(-1, 1, self.d_qk),
            v.reshape(-1, 1, self.d_v),
            pattern,
            mask=visible,
            dropout=self.attention_dropout if training else 0.0,
            return_lse=True,
            backend=self.backend,
        )
        return _join_rounds(out.reshape(self.n_hashes, *v.shape), lse.reshape(self.n_hashes, *v.shape[:2], 1), v)

    def _chunks(self, q: Tensor, offsets: Tensor, real: Tensor, training: bool) -> tuple[AttentionPattern, Tensor]:
        rotations = torch.randn_like(self.rotations) if training else self.rotations
        before, after = self.n_chunks_before, self.n_chunks_after
        query_offsets, query_index, key_index, visible = lsh_chunks(
            q, rotations, offsets, real, self.factors, self.chunk_len, before, after, self.causal
        )
        key_offsets = equal_offsets(query_offsets.shape[0] - 1, (before + 1 + after) * self.chunk_len, q.device)
        keys = q.shape[0] * self.n_heads
        pattern = AttentionPattern(query_offsets, query_index, key_offsets, key_index, self.n_hashes * keys, keys)
        return pattern, visible


def _join_rounds(out: Tensor, lse: Tensor, own_value: Tensor) -> Tensor:
    """One softmax over the keys of all rounds, from out [R, N, H, D] and lse [R, N, H, 1].

    A token attends to itself only if it saw no other. Deciding that here needs no large negative logit, which
    half precision could not hold.
    """
    alone = lse.isneginf().all(dim=0)
    weights = lse.masked_fill(alone, 0).softmax(dim=0)
    return torch.where(alone, own_value, (weights * out).sum(dim=0).to(own_value.dtype))


def _bucket_factors(n_buckets: int | Sequence[int] | None) -> list[int]:
    """The factors of the bucket count; none if it is automatic."""
    if n_buckets is None:
        return []
    factors = list(n_buckets) if isinstance(n_buckets, Sequence) else [n_buckets]
    if not factors or any(factor < 2 or factor % 2 for factor in factors) or math.prod(factors) > MOST_BUCKETS:
        raise InputError(f"n_buckets must be an even number or a list of even factors below 2^32, but is {n_buckets}.")
    return factors


def _require_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise InputError(f"{name} must be at least {least}, but is {value}.")
