"""Time and memory of `Attention` on long sequences, beside the same weights on torch's own attention (SDPA).

    python scripts/benchmarks/long_sequence.py                  # 65,536 x 65,536: several minutes on a CPU
    python scripts/benchmarks/long_sequence.py --length 8192 --masked 0.5

Each case runs in a process of its own, whose peak memory is reported.
"""

import argparse
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from harness import in_new_process, peak_megabytes
from torch import Tensor

from stratformer.layers import Attention

SAMPLED_ROWS = 64


@dataclass
class Result:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    added_gb: float
    error: float


def with_sdpa(layer: Attention, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
    q, k, v = (
        part.unflatten(-1, (layer.heads, layer.dim_head)).transpose(1, 2).contiguous()
        for part in (layer.to_q(x), *layer.to_kv(context).chunk(2, dim=-1))
    )
    return layer.to_out(F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2))


def measure(ours: bool, length: int, backward: bool, masked: float, backend: str) -> Result:
    torch.manual_seed(0)
    before = peak_megabytes()
    layer = Attention(
        dim=512, dim_head=64, heads=8, memory_efficient=True, q_bucket_size=1024, k_bucket_size=2048, backend=backend
    )
    x, context = (torch.randn(1, length, 512, requires_grad=backward) for _ in range(2))
    mask = torch.rand(1, length) >= masked

    start, cpu_start = time.perf_counter(), time.process_time()
    out = layer(x, context, mask) if ours else with_sdpa(layer, x, context, mask)
    if backward:
        out.sum().backward()
    seconds, cpu_seconds, peak = time.perf_counter() - start, time.process_time() - cpu_start, peak_megabytes()

    rows = torch.randperm(length)[:SAMPLED_ROWS]
    with torch.no_grad():
        error = (out[:, rows] - with_sdpa(layer, x[:, rows], context, mask)).abs().max().item()
    return Result(seconds, cpu_seconds, peak / 1000, (peak - before) / 1000, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=65_536, help="queries, and context rows, of the forward case")
    parser.add_argument("--backward-length", type=int, default=16_384, help="the longer of the two backward cases")
    parser.add_argument("--masked", type=float, default=0.0, help="share of the keys that the mask hides")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()

    def run(ours: bool, length: int, backward: bool) -> Result:
        result = in_new_process(measure, ours, length, backward, arguments.masked, arguments.backend)
        print(
            f"| {'Attention' if ours else 'SDPA'} | {length:,} | {'yes' if backward else 'no'} | {result.seconds:.1f} "
            f"| {result.cpu_seconds:.1f} | {result.peak_gb:.2f} | {result.added_gb:.2f} | {result.error:.1e} |",
            flush=True,
        )
        return result

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {arguments.masked:.0%} of keys masked\n")
    print("| layer | length | backward | seconds | CPU seconds | peak GB | added GB | error of sampled rows |")
    print("|---" * 8 + "|")
    ours, sdpa = (run(which, arguments.length, False) for which in (True, False))
    short, long = (run(True, arguments.backward_length // part, True) for part in (2, 1))
    print(f"\nCPU time against SDPA: {ours.cpu_seconds / sdpa.cpu_seconds:.2f} times")
    print(f"Added memory with backward, at twice the length: {long.added_gb / short.added_gb:.2f} times")


if __name__ == "__main__":
    main()
