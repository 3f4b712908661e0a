"""Registers functions as torch operators, which autograd and `torch.compile` see as single steps.

`torch.library.custom_op` would do, but its first call imports the compiler: a third of the start-up of `predict`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch


def operator(name: str, schema: str | None = None, differentiable: bool = False) -> Callable[[Any], Any]:
    """A decorator. Give its result to `register_fake`, and a `differentiable` one to `register_autograd` too."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"stratformer::{name} has no derivative.")

    def register(function: Any) -> Any:
        untraced = functools.cache(lambda: torch.compiler.disable(function))

        def run(*arguments: Any) -> Any:
            return (untraced() if "torch._dynamo" in sys.modules else function)(*arguments)

        signature = schema or torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"stratformer::{name}", signature, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(f"stratformer::{name}", "default", run)
        op = getattr(torch.ops.stratformer, name).default
        if not differentiable:
            torch.library.register_autograd(op, refuse)
        return op

    return register
