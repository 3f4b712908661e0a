"""Multi-head self- and cross-attention over padded batches or packed sets."""

from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.layers._sets import check_pair_count, checked_offsets, key_of_pairs
from stratformer.layers.dense import DenseAttention
from stratformer.ops.attention.masks import as_bool


class Attention(nn.Module):
    """Exact attention whose memory is linear in length, forward and backward.

    Arguments and weight names are those of memory-efficient-attention-pytorch's module.

    Args:
        dim: channels of the input, the context and the output.
        heads, dim_head: number and width of the heads.
        dropout: share of the attention weights dropped in training, after the softmax.
        causal: query i sees keys j <= i + Nk - Nq, so the last query of a set is level with its last key.
        q_bucket_size: queries handled at a time when there is a bias, or a mask that is more than a key mask.
        memory_efficient, k_bucket_size: accepted and without effect; the kernels always work in blocks.
        backend: a backend of `sparse_attention`. "auto" also uses torch's fused attention where that is faster.
    """

    def __init__(
        self,
        *,
        dim: int,
        heads: int = 8,
        dim_head: int = 64,
        dropout: float = 0.0,
        causal: bool = False,
        memory_efficient: bool = False,
        q_bucket_size: int = 512,
        k_bucket_size: int = 1024,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if min(dim, heads, dim_head) < 1:
            raise InputError(f"dim, heads and dim_head must be positive, but are {dim}, {heads} and {dim_head}.")
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, but is {dropout}.")
        self.dim, self.heads, self.dim_head = dim, heads, dim_head
        self.dropout, self.causal, self.backend = dropout, causal, backend
        self.memory_efficient, self.q_bucket_size, self.k_bucket_size = memory_efficient, q_bucket_size, k_bucket_size
        self.to_q = nn.Linear(dim, heads * dim_head, bias=False)
        self.to_kv = nn.Linear(dim, 2 * heads * dim_head, bias=False)
        self.to_out = nn.Linear(heads * dim_head, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        attn_bias: Tensor | None = None,
        memory_efficient: bool | None = None,
        q_bucket_size: int | None = None,
        k_bucket_size: int | None = None,
        *,
        offsets: Tensor | None = None,
        context_offsets: Tensor | None = None,
    ) -> Tensor:
        """Attend from `x` to `context` (default: `x`). The result is shaped like `x`; a row with no key is zero.

        Padded: `x` [B, Nq, dim] and `context` [B, Nk, dim]. `mask` is [B, Nk], or like `attn_bias` anything else
        that broadcasts to [B, heads, Nq, Nk].

        Packed: `x` [Nq, dim] with `offsets` [B + 1], and `context` [Nk, dim] with `context_offsets`. `mask` is [Nk];
        `attn_bias` is [pairs] or [pairs, heads], ordered by set, query and key.

        In a mask, nonzero means attend; an additive one is refused. The bias is added to the scaled logits.
        """
        if (context is not None and offsets is not None) != (context_offsets is not None):
            raise InputError("Packed cross-attention takes context, offsets and context_offsets together.")
        context = x if context is None else context
        self._check_rows(x, context, packed=offsets is not None)
        mask = None if mask is None else as_bool(mask)
        attend = DenseAttention(self.causal, self.dropout if self.training else 0.0, self.backend)
        if offsets is None:
            bucket = self.q_bucket_size if q_bucket_size is None else q_bucket_size
            out = self._padded(attend, x, context, mask, attn_bias, bucket)
        else:
            offsets = checked_offsets(offsets, x, "offsets")
            keys = offsets if context_offsets is None else checked_offsets(context_offsets, context, "context_offsets")
            out = self._packed(attend, x, context, mask, attn_bias, offsets, keys)
        return self.to_out(out.flatten(-2))

    def _padded(
        self, attend: DenseAttention, x: Tensor, context: Tensor, mask: Tensor | None, bias: Tensor | None, bucket: int
    ) -> Tensor:
        if bucket < 1:
            raise InputError(f"q_bucket_size must be positive, but is {bucket}.")
        logits = (x.shape[0], self.heads, x.shape[1], context.shape[1])
        key_mask = None
        if mask is not None:
            mask = _four_axes(mask[:, None, None] if mask.ndim == 2 else mask, logits, "mask")
            if mask.shape[1] == 1 and mask.shape[2] == 1:
                key_mask = mask[:, 0, 0].expand(context.shape[:2])
        q, k, v = self._project(x, context, key_mask)
        if bias is None and (mask is None or key_mask is not None):
            return attend.padded(q, k, v, key_mask)
        bias = None if bias is None else _four_axes(bias, logits, "attn_bias")
        return attend.padded_pairwise(q, k, v, mask, bias, bucket)

    def _packed(
        self,
        attend: DenseAttention,
        x: Tensor,
        context: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        offsets: Tensor,
        context_offsets: Tensor,
    ) -> Tensor:
        if offsets.shape != context_offsets.shape:
            raise InputError(f"offsets has {len(offsets) - 1} sets but context_offsets has {len(context_offsets) - 1}.")
        if mask is not None and mask.shape != context.shape[:1]:
            raise InputError(f"A packed mask has one entry per key, {len(context)}, but is {list(mask.shape)}.")
        q, k, v = self._project(x, context, mask)
        if bias is None:
            return attend.packed(q, k, v, offsets, context_offsets, mask)
        context_offsets = check_pair_count(offsets, context_offsets, bias.shape[0])
        if mask is not None:
            mask = mask[key_of_pairs(offsets, context_offsets, bias.shape[0])]
        return attend.packed_pairwise(q, k, v, offsets, context_offsets, mask, bias)

    def _project(self, x: Tensor, context: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each [..., heads, dim_head]."""
        if key_mask is not None:  # padding may hold anything, and a weight of zero does not cancel a NaN
            context = context.masked_fill(~key_mask[..., None], 0)
        k, v = self.to_kv(context).unflatten(-1, (2, self.heads, self.dim_head)).unbind(-3)
        return self.to_q(x).unflatten(-1, (self.heads, self.dim_head)), k, v

    def _check_rows(self, x: Tensor, context: Tensor, packed: bool) -> None:
        for name, rows in (("x", x), ("context", context)):
            if rows.ndim != (2 if packed else 3) or rows.shape[-1] != self.dim:
                raise InputError(
                    f"{name} must be [batch, length, {self.dim}], or [rows, {self.dim}] with offsets, "
                    f"but is {list(rows.shape)} {'with' if packed else 'without'} offsets."
                )
        if not packed and x.shape[0] != context.shape[0]:
            raise InputError(f"x has {x.shape[0]} examples but context has {context.shape[0]}.")


def _four_axes(term: Tensor, logits: tuple[int, int, int, int], name: str) -> Tensor:
    """`term` with leading axes added, if it broadcasts to the shape of the logits."""
    full = term[(None,) * (4 - term.ndim)]
    if full.ndim != 4 or any(size != 1 and size != wanted for size, wanted in zip(full.shape, logits, strict=True)):
        raise InputError(
            f"{name} reads as {list(full.shape)}, which does not broadcast to [batch, heads, queries, keys] = "
            f"{list(logits)}."
        )
    return full
