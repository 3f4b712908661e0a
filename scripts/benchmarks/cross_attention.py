"""The decoder's masked cross-attention, forward plus backward, beside torch's own attention (SDPA).

python scripts/benchmarks/cross_attention.py [--device cuda]
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from harness import Comparison, print_table, time_in_turns
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stratformer.ops import AttentionPattern, sparse_attention

QUERIES, HEADS, HEAD_SIZE = 100, 8, 16


def _random_half(keys: int) -> Tensor:
    return torch.rand(QUERIES, keys) < 0.5


def _nearest_twentieth(keys: int) -> Tensor:
    distances = torch.cdist(torch.rand(QUERIES, 3), torch.rand(keys, 3))
    return distances <= distances.kthvalue(max(1, keys // 20), keepdim=True).values


def _compare(work: str, masks: list[Tensor], device: str) -> list[Comparison]:
    """Each method gets inputs in its own layout and masks in the form that it wants, so only attention is timed."""
    sizes = [mask.shape[1] for mask in masks]
    offsets = torch.arange(len(sizes) + 1) * QUERIES, torch.tensor([0, *sizes]).cumsum(0)
    pattern = AttentionPattern.from_offsets(*offsets).to(device)
    q, upstream = torch.randn(2, pattern.num_queries, HEADS, HEAD_SIZE, device=device)
    k, v = torch.randn(2, pattern.num_keys, HEADS, HEAD_SIZE, device=device)
    scenes = q.split(QUERIES), k.split(sizes), v.split(sizes)
    biases = [torch.where(mask, 0.0, -torch.inf).to(device) for mask in masks]

    def differentiate(attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        out = attend(*inputs)
        torch.autograd.grad(out, inputs, upstream)
        return out.detach()

    def sdpa(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(0, 1)

    def loop(*qkv: Tensor) -> Tensor:
        return torch.cat([sdpa(bias, *qkv[3 * scene : 3 * scene + 3]) for scene, bias in enumerate(biases)])

    def leaf(rows: Tensor) -> Tensor:
        return rows.transpose(1, 2).contiguous().requires_grad_()

    ours = partial(sparse_attention, pattern=pattern, mask=torch.cat([mask.flatten() for mask in masks]).to(device))
    padded_bias = pad_sequence([bias.T for bias in biases], True, -torch.inf).mT.contiguous()[:, None]
    methods = {
        "ours": partial(differentiate, ours, *(x.clone().requires_grad_() for x in (q, k, v))),
        "padded SDPA": partial(
            differentiate, partial(sdpa, padded_bias), *(leaf(pad_sequence(list(x), True)) for x in scenes)
        ),
        "SDPA scene by scene": partial(
            differentiate, loop, *(leaf(x[None]) for scene in zip(*scenes, strict=True) for x in scene)
        ),
    }
    for method in methods.values():
        torch.testing.assert_close(method(), methods["ours"](), atol=1e-3, rtol=1e-3)
    times = time_in_turns(methods, warm_up=0)
    return [Comparison(work, name, times["ours"], times[name], "ms") for name in methods if name != "ours"]


def compare(device: str = "cpu", most_keys: int = 35_000) -> list[Comparison]:
    torch.manual_seed(0)
    sizes = np.geomspace(most_keys * 2 / 35, most_keys, 8).round().astype(int).tolist()
    cases = {"half of the pairs masked": _random_half, "nearest 5% of the keys": _nearest_twentieth}
    return [
        row
        for name, make_mask in cases.items()
        for row in _compare(f"cross-attention, {name}", [make_mask(size) for size in sizes], device)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    print_table(compare(**vars(parser.parse_args())))
