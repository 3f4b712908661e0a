"""How a call is cut into work: the tile shape, from sizes the host knows, and the work list, built on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from stratformer.ops.attention.backends.problem import Problem
from stratformer.ops.attention.backends.triton.tiles import INTERPRETED

MIN_SPAN = 256  # keys; a shorter list is never shared among programs
PROGRAMS_PER_PROCESSOR = 4
ELEMENTS_PER_WARP = 512  # queries x keys x channels of a vector tile
MAX_MATRIX_ROW_BYTES = 256  # with wider heads, the smallest matrix tile spills over a kilobyte per thread
WIDEN_TILES = INTERPRETED


class TileShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    matrix: bool = False
    bins: int = 1  # table rows that one program of the table kernel owns


class WorkList(NamedTuple):
    """Items are (group, tile of its queries, span of its keys), ordered so. Only `size` is known to the host."""

    groups: Tensor  # [size], the group of each item
    starts: Tensor  # [groups], each group's first item
    used: Tensor  # [], items in use
    span: Tensor  # [], keys per item
    size: int


def padded(width: int) -> int:
    """The power of two that holds a head; matrix units need 16 at least."""
    return max(16, 1 << (width - 1).bit_length())


def row_tile(problem: Problem) -> TileShape:
    """The tile of the forward pass and of the gradients of q, k and v, fitted to the mean group."""
    mean_queries, width = _mean_queries(problem), _width(problem)
    row_bytes = width * problem.q.element_size()
    if problem.num_bins == 0 and mean_queries >= 8 and row_bytes <= MAX_MATRIX_ROW_BYTES:
        queries = 32 if mean_queries >= 24 and row_bytes <= 128 else 16
        keys = 32 if row_bytes <= (128 if problem.seed is None else 64) else 16  # Dropout's hashes take registers too.
        return _for_interpreter(problem, TileShape(queries, keys, warps=4, matrix=True))
    # Small tiles waste little on windows of about 17 queries and 35 keys, and a single warp needs no barriers.
    most_pairs = max(1, 4 * ELEMENTS_PER_WARP // width)
    queries, keys = (1, 16) if mean_queries < 2 else (4, 8)
    keys = min(keys, most_pairs)
    queries = min(queries, most_pairs // keys)
    warps = min(8, max(1, queries * keys * width // ELEMENTS_PER_WARP))
    return _for_interpreter(problem, TileShape(queries, keys, warps))


def table_tile(problem: Problem) -> TileShape:
    """The tile of the table gradients, whose nine [bins, width] sums stay in registers."""
    width = _width(problem)
    bins = min(padded(problem.num_bins), max(16, 1024 // width))
    queries = 1 if _mean_queries(problem) < 2 else max(1, 64 // width)
    return _for_interpreter(problem, TileShape(queries, keys=16, warps=4 if width <= 64 else 8, bins=bins))


def _for_interpreter(problem: Problem, shape: TileShape) -> TileShape:
    """The interpreter's time goes by operations and hardly by their size, so it gets tiles that hold a whole group."""
    if not WIDEN_TILES:
        return shape
    keys = len(problem.k) if problem.key_index is None else len(problem.key_index)
    most_pairs = 2**17 // max(_width(problem), shape.bins)
    keys = min(padded(keys // (len(problem.query_offsets) - 1)), 128)
    queries = 1 if shape.queries == 1 else min(padded(int(_mean_queries(problem))), 64, most_pairs // keys)
    return shape._replace(queries=queries, keys=keys) if queries >= shape.queries else shape


def resident_programs(device: torch.device) -> int:
    """About how many programs fill the device. The interpreter gets a few, so that it also runs split groups."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    return processors * PROGRAMS_PER_PROCESSOR


class Plan:
    """The work of one call. Nothing here reads a tensor's values on the host."""

    def __init__(self, problem: Problem, shape: TileShape) -> None:
        self.shape = shape
        self._target = max(1, resident_programs(problem.q.device) // problem.q.shape[1])
        key_counts = problem.key_offsets.diff()
        tiles = _ceil_div(problem.query_offsets.diff(), shape.queries)
        queries = _listed_queries(problem)
        most_tiles = min(queries, queries // shape.queries + len(key_counts))
        self.splits = len(key_counts) < self._target
        if not self.splits:  # The groups alone fill the device, so one span holds all keys.
            self._span = problem.key_offsets[-1].clone()
            self.work = self._work_list(tiles * key_counts.sign(), most_tiles)
            return
        even_share = _ceil_div((tiles * key_counts).sum(), self._target * shape.keys) * shape.keys
        self._span = even_share.clamp_min(MIN_SPAN)
        self._spans = _ceil_div(key_counts, self._span)
        self._items = tiles * self._spans
        # Items = sum of tiles x ceil(keys / span), which is at most all tiles + (sum of tiles x keys) / span.
        self.work = self._work_list(self._items, most_tiles + self._target)

    def split_work(self) -> WorkList:
        """With `splits`: the items of groups with several spans. Their ceil(keys / span) is below 2 x keys / span."""
        return self._work_list(self._items * (self._spans > 1), 2 * self._target)

    def _work_list(self, items: Tensor, most: int) -> WorkList:
        size = -(-max(most, 1) // 16) * 16  # Triton compiles once more for integers that are not multiples of 16.
        ends = items.cumsum(0)
        groups = torch.searchsorted(ends, torch.arange(size, device=ends.device), right=True)
        return WorkList(groups, ends - items, ends[-1].clone(), self._span, size)


def _width(problem: Problem) -> int:
    return padded(max(problem.q.shape[2], problem.v.shape[2]))


def _mean_queries(problem: Problem) -> float:
    return _listed_queries(problem) / (len(problem.query_offsets) - 1)


def _listed_queries(problem: Problem) -> int:
    return len(problem.q) if problem.query_index is None else min(len(problem.q), len(problem.query_index))


def _ceil_div(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + (divisor - 1)) // divisor
