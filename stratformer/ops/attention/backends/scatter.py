"""The reference's chunked edge list with its reductions done by torch-scatter.

It runs inside the registered op, where `torch.compile`, which crashes on torch-scatter, does not look.
"""

import functools

import torch
import torch_scatter
from torch import Tensor

from stratformer.ops.attention.backends import reference


def _add(target: Tensor, index: Tensor, rows: Tensor) -> None:
    torch_scatter.scatter_sum(rows, index, dim=0, out=target)


def _maximum(target: Tensor, index: Tensor, rows: Tensor) -> None:
    """A query's pairs are adjacent, so its maximum is a segment reduction, without atomics."""
    queries, counts = index.unique_consecutive(return_counts=True)
    bounds = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    largest = torch_scatter.segment_csr(rows, bounds, reduce="max")
    target[queries] = torch.maximum(target[queries], largest)


_REDUCERS = reference.Reducers(add=_add, maximum=_maximum)
forward = functools.partial(reference.forward, reducers=_REDUCERS)
backward = functools.partial(reference.backward, reducers=_REDUCERS)
