"""Registers the unfused steps with `torch.library`. The gradient of each is written with the others."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.attention.backends import choose_backend, cpu_pairs, reference_pairs
from stratformer.ops.attention.backends.problem import Groups
from stratformer.ops.operators import operator

_GROUPS = (
    "Tensor query_offsets, Tensor? query_index, Tensor key_offsets, Tensor? key_index, "
    "SymInt num_queries, SymInt num_keys, SymInt num_pairs, str backend"
)
_NUM_SETTINGS = len(Groups._fields) + 1


def _implementation(backend: str, like: Tensor) -> ModuleType:
    if backend == "auto" and like.device.type != "cpu":
        return reference_pairs
    return cpu_pairs if choose_backend(backend, like.device, like.dtype).name == "cpu" else reference_pairs


def _define(name: str, operands: str, shape: Callable[..., tuple[int, ...]], gradients: Callable[..., Any]) -> Any:
    """Register `name(*operands, *groups, backend)`, whose result has `shape(*operands, groups)`."""

    def split(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return *arguments[:-_NUM_SETTINGS], Groups(*arguments[-_NUM_SETTINGS:-1])

    def run(*arguments: Any) -> Tensor:
        step = getattr(_implementation(arguments[-1], arguments[0]), name)
        return step(*split(arguments)).to(arguments[0].dtype)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(*([output, *tensors[1:]] if name == "softmax" else tensors))

    def differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = [
            other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        return *gradients(upstream, *saved), *[None] * _NUM_SETTINGS

    op = operator(f"pair_{name}", f"({operands}, {_GROUPS}) -> Tensor", differentiable=True)(run)
    register_fake(op, lambda *arguments: arguments[0].new_empty(shape(*split(arguments))))
    register_autograd(op, differentiate, setup_context=save)
    return op


def _scores_gradients(upstream: Tensor, q: Tensor, k: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return aggregate(upstream, k, False, *settings), aggregate(upstream, q, True, *settings)


def _aggregate_gradients(
    upstream: Tensor, weights: Tensor, rows: Tensor, to_keys: bool, *settings: Any
) -> tuple[Tensor, Tensor, None]:
    by_query, by_key = (rows, upstream) if to_keys else (upstream, rows)
    return scores(by_query, by_key, *settings), aggregate(weights, upstream, not to_keys, *settings), None


def _softmax_gradients(upstream: Tensor, weights: Tensor, *settings: Any) -> tuple[Tensor]:
    # Against keys of 1, aggregating sums over a query's pairs and scoring hands that sum back to each of them.
    ones = weights.new_ones((Groups(*settings[:-1]).num_keys, weights.shape[1], 1))
    mean = scores(aggregate(weights * upstream, ones, False, *settings), ones, *settings)
    return (weights * (upstream - mean),)


scores = _define("scores", "Tensor q, Tensor k", lambda q, k, groups: (groups.num_pairs, q.shape[1]), _scores_gradients)
softmax = _define("softmax", "Tensor scores", lambda scores, groups: scores.shape, _softmax_gradients)
aggregate = _define(
    "aggregate",
    "Tensor weights, Tensor rows, bool to_keys",
    lambda weights, rows, to_keys, groups: (groups.num_keys if to_keys else groups.num_queries, *rows.shape[1:]),
    _aggregate_gradients,
)
