"""Attention of whole sets to whole sets, by the fastest route whose memory is linear in their lengths.

Shapes: B sets, H heads of D channels; padded tensors are [B, N, H, D] and packed ones [N, H, D].
"""

import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stratformer.layers._sets import equal_offsets
from stratformer.ops.attention.function import sparse_attention
from stratformer.ops.scenes import scene_of_rows
from stratformer.structures.pattern import AttentionPattern

# From this many pairs in the average set, a call of torch's kernel for each set beats one call of ours for all.
_LARGE_SET = 64 * 64


@dataclass(frozen=True)
class DenseAttention:
    """The settings of one call, and the routes that it can take."""

    causal: bool
    dropout: float
    backend: str

    def padded(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """`key_mask` is bool [B, Nk]."""
        # torch's kernel computes masked keys too. Dropping them first needs their count on the host.
        drop_keys = key_mask is not None and q.is_cpu and not torch.compiler.is_compiling()
        if not drop_keys and self._suits_torch(q, key_mask) and (not self.causal or q.shape[1] == k.shape[1]):
            return self._torch(q, k, v, key_mask)
        sets = q.shape[0]
        offsets = equal_offsets(sets, q.shape[1], q.device), equal_offsets(sets, k.shape[1], q.device)
        key_mask = None if key_mask is None else key_mask.flatten()
        return self.packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, key_mask).reshape(q.shape)

    def packed(
        self, q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, key_mask: Tensor | None
    ) -> Tensor:
        """`key_mask` is bool [Nk]; masked keys are left out of the groups."""
        key_index, query_rank, key_rank = None, None, None
        kept_offsets = key_offsets
        if key_mask is not None:
            key_index = torch.argsort((~key_mask).to(torch.uint8), stable=True)
            kept_offsets = F.pad(key_mask.cumsum(0), (1, 0))[key_offsets]
        if self._suits_torch_per_set(q, query_offsets, key_offsets, key_mask):
            return self._torch_per_set(q, k, v, query_offsets, kept_offsets, key_index)
        if self.causal and key_mask is not None:
            query_rank, key_rank = _rank_from_end(query_offsets, q.shape[0]), _rank_from_end(key_offsets, k.shape[0])
        pattern = AttentionPattern(
            query_offsets, None, kept_offsets, key_index, q.shape[0], k.shape[0], query_rank, key_rank
        )
        return sparse_attention(q, k, v, pattern, causal=self.causal, dropout=self.dropout, backend=self.backend)

    def padded_pairwise(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, bucket: int
    ) -> Tensor:
        """`mask` (bool) and `bias` have four axes and broadcast to [B, H, Nq, Nk].

        They are spelled out for `bucket` queries at a time, and again in the backward pass, so that a mask or bias
        that is shared by examples or queries never grows to its full size.
        """
        if torch.compiler.is_compiling() or q.shape[1] <= bucket:  # a traced loop would fix the length
            return self._bucket(q, k, v, mask, bias, k.shape[1])
        queries = q.split(bucket, dim=1)
        masks, biases = (_split_queries(term, bucket, len(queries)) for term in (mask, bias))
        outputs, last_key = [], k.shape[1] - q.shape[1]
        for part, part_mask, part_bias in zip(queries, masks, biases, strict=True):
            last_key += part.shape[1]
            keys = max(last_key, 0) if self.causal else k.shape[1]
            outputs.append(checkpoint(self._bucket, part, k, v, part_mask, part_bias, keys, use_reentrant=False))
        return torch.cat(outputs, dim=1)

    def packed_pairwise(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_offsets: Tensor,
        key_offsets: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """`mask` and `bias` are [pairs] or [pairs, H]."""
        pattern = AttentionPattern(query_offsets, None, key_offsets, None, q.shape[0], k.shape[0])
        return sparse_attention(
            q, k, v, pattern, mask=mask, bias=bias, causal=self.causal, dropout=self.dropout, backend=self.backend
        )

    def _bucket(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor:
        """Padded queries against the first `keys` keys of each set."""
        sets, queries = q.shape[:2]
        mask, bias = (None if term is None else _per_pair(term, sets, queries, keys) for term in (mask, bias))
        offsets = equal_offsets(sets, queries, q.device), equal_offsets(sets, keys, q.device)
        k, v = k[:, :keys].flatten(0, 1), v[:, :keys].flatten(0, 1)
        return self.packed_pairwise(q.flatten(0, 1), k, v, *offsets, mask, bias).reshape(q.shape)

    def _suits_torch(self, q: Tensor, key_mask: Tensor | None) -> bool:
        """Whether we may choose, and torch has a fused kernel for the case; its fallback is quadratic."""
        if self.backend != "auto" or os.environ.get("STRATFORMER_BACKEND", "auto") not in ("", "auto"):
            return False
        if self.causal and key_mask is not None:
            return False
        if q.is_cuda:
            return q.dtype != torch.float64 and q.shape[-1] % 8 == 0
        return q.is_cpu and self.dropout == 0

    def _suits_torch_per_set(
        self, q: Tensor, query_offsets: Tensor, key_offsets: Tensor, key_mask: Tensor | None
    ) -> bool:
        if torch.compiler.is_compiling() or not q.is_cpu or not self._suits_torch(q, key_mask):
            return False
        large = bool((query_offsets.diff() * key_offsets.diff()).double().mean() >= _LARGE_SET)
        return large and (not self.causal or torch.equal(query_offsets, key_offsets))

    def _torch(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if key_mask is not None:
            # Kernels disagree about a row with no key, so such a set sees all its keys, whose values are zero.
            v = v.masked_fill(~key_mask[:, None, :, None], 0)
            key_mask = (key_mask | ~key_mask.any(dim=1, keepdim=True))[:, None, None, :]
        return F.scaled_dot_product_attention(q, k, v, key_mask, self.dropout, self.causal).transpose(1, 2)

    def _torch_per_set(
        self, q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, key_index: Tensor | None
    ) -> Tensor:
        query_counts, key_counts = query_offsets.diff().tolist(), key_offsets.diff().tolist()
        if key_index is not None and sum(key_counts) < len(k):
            kept = key_index[: sum(key_counts)]
            k, v = k.index_select(0, kept), v.index_select(0, kept)
        sets = zip(
            q[None].split(query_counts, 1), k[None].split(key_counts, 1), v[None].split(key_counts, 1), strict=True
        )
        return torch.cat([self._torch(*rows, None)[0] for rows in sets])


def _rank_from_end(offsets: Tensor, rows: int) -> Tensor:
    """Positions [rows] at which the last rows of all sets are level."""
    return torch.arange(rows, device=offsets.device) - offsets[scene_of_rows(offsets, rows) + 1]


def _split_queries(term: Tensor | None, bucket: int, buckets: int) -> list[Tensor | None]:
    return [term] * buckets if term is None or term.shape[2] == 1 else list(term.split(bucket, dim=2))


def _per_pair(term: Tensor, sets: int, queries: int, keys: int) -> Tensor:
    """[B or 1, H or 1, Nq or 1, Nk or 1] -> [pairs, H] or [pairs]."""
    term = term[..., :keys].expand(sets, -1, queries, keys)
    return term.flatten() if term.shape[1] == 1 else term.permute(0, 2, 3, 1).flatten(0, 2)
