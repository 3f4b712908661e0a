"""Attention as one dense softmax per query, written from the definition and sharing no code with the backends."""

from dataclasses import dataclass, field

import torch

from stratformer.ops import AttentionPattern, RelativePosition, sparse_attention

TABLES = ("query_table", "key_table", "value_table")


@dataclass
class Call:
    """One call of the op on the CPU. `groups` and `pairs` say in plain lists what `pattern` should mean."""

    groups: list[tuple[list[int], list[int]]]
    pairs: list[tuple[int, int]]  # in the order of mask and bias
    pattern: AttentionPattern
    leaves: dict[str, torch.Tensor]  # q, k, v, and perhaps tables and bias: all that gets a gradient
    grad_out: torch.Tensor
    grad_lse: torch.Tensor
    position: tuple | None = None  # query_xyz, key_xyz, offset, step
    mask: torch.Tensor | None = None
    ranks: tuple[torch.Tensor, torch.Tensor] | None = None
    keywords: dict = field(default_factory=dict)  # scale, causal, dropout


def run_backend(call, backend, device, view=lambda tensor: tensor):
    """The output, the log-sum-exp and all gradients by name. `view` changes the strides of q, k, v and grad_out."""
    leaves = {name: x.detach().to(device).requires_grad_() for name, x in call.leaves.items()}
    position = None
    if call.position is not None:
        query_xyz, key_xyz, offset, step = call.position
        position = RelativePosition(query_xyz.to(device), key_xyz.to(device), offset, step, *map(leaves.get, TABLES))
    pattern = call.pattern if call.ranks is None else call.pattern.with_ranks(*call.ranks)
    torch.manual_seed(0)
    out, lse = sparse_attention(
        *(view(leaves[name]) for name in "qkv"),
        pattern.to(device),
        position,
        mask=None if call.mask is None else call.mask.to(device),
        bias=leaves.get("bias"),
        return_lse=True,
        backend=backend,
        **call.keywords,
    )
    return _with_gradients(out, lse, leaves, view(call.grad_out.to(device)), call.grad_lse.to(device))


def run_oracle(call, dtype, device):
    """The same by autograd with every operation in `dtype`. `device` is where the backend draws its dropout seed."""
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in call.leaves.items()}
    number, key = _slots(call)  # [Nq, most keys], -1 where a query has no more
    q, k, v = leaves["q"][:, None], _rows(leaves["k"], key), _rows(leaves["v"], key)
    tq, tk, tv = (_table_rows(call, leaves.get(name), key) for name in TABLES)
    scale = call.keywords.get("scale", q.shape[-1] ** -0.5)
    logits = (q * scale * (k + tq) + k * tk).sum(-1)  # [Nq, most keys, H]
    if "bias" in leaves:
        logits = logits + _per_pair(leaves["bias"], number)

    visible = (number >= 0)[..., None] & (logits != -torch.inf)
    if call.mask is not None:
        visible &= _per_pair(call.mask, number)
    if call.keywords.get("causal"):
        visible &= _is_past(call, key)[..., None]
    blind = ~visible.any(1, keepdim=True)
    logits = logits.masked_fill(~visible, -torch.inf).masked_fill(blind, 0)
    weights = logits.softmax(1) * ~blind
    if dropout := call.keywords.get("dropout"):
        weights = weights * _kept(call, key, device) * (1 / (1 - dropout) if dropout < 1 else 0)
    out = (weights[..., None] * (v + tv)).sum(1)
    lse = logits.logsumexp(1).masked_fill(blind[:, 0], -torch.inf)
    return _with_gradients(out, lse, leaves, call.grad_out.to(dtype), call.grad_lse)


def _with_gradients(out, lse, leaves, grad_out, grad_lse):
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (grad_out, grad_lse.to(lse.dtype)))
    named = {"out": out, "lse": lse, **{f"grad_{name}": x for name, x in zip(leaves, gradients, strict=True)}}
    return {name: x.detach().cpu() for name, x in named.items()}


def _slots(call):
    by_query = [[] for _ in call.leaves["q"]]
    for number, (query, key) in enumerate(call.pairs):
        by_query[query].append((number, key))
    width = max([1, *map(len, by_query)])
    padded = [row + [(-1, -1)] * (width - len(row)) for row in by_query]
    return torch.tensor(padded, dtype=torch.int64).reshape(-1, width, 2).unbind(-1)


def _rows(tensor, index):
    """Index -1 gives zeros."""
    return torch.cat([tensor, tensor.new_zeros((1, *tensor.shape[1:]))])[index]


def _per_pair(tensor, number):
    return _rows(tensor if tensor.dim() == 2 else tensor[:, None], number)


def _table_rows(call, table, key):
    if table is None:
        return 0
    query_xyz, key_xyz, offset, step = call.position
    shifted = (query_xyz[:, None] - _rows(key_xyz, key)) + torch.tensor(offset, dtype=torch.float32)
    bins = (shifted * torch.tensor(1 / step, dtype=torch.float32)).floor().clamp(0, len(table) - 1).long()
    return sum(table[bins[..., axis], :, :, axis] for axis in range(3))


def _is_past(call, key):
    if call.ranks is not None:
        return _rows(call.ranks[1], key) <= call.ranks[0][:, None]
    past = torch.zeros_like(key, dtype=torch.bool)
    for queries, keys in call.groups:
        for place, query in enumerate(queries):
            past[query, : max(0, place + len(keys) - len(queries) + 1)] = True
    return past


def _kept(call, key, device):
    """Which pairs the seed keeps, read off the reference's output for one-hot values. Pairs must be distinct."""
    q, k = (torch.zeros(call.leaves[name].shape, device=device) for name in "qk")
    one_hot = torch.eye(len(k), device=device)[:, None].expand(-1, k.shape[1], -1)
    torch.manual_seed(0)
    out = sparse_attention(
        q, k, one_hot, call.pattern.to(device), dropout=call.keywords["dropout"], backend="reference"
    )
    return out.cpu().transpose(1, 2).gather(1, key.clamp_min(0)[..., None].expand(-1, -1, k.shape[1])) > 0
