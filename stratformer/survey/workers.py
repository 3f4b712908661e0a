"""Where the jobs of a call run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from stratformer.inference.predictor import Predictor
from stratformer.settings import require
from stratformer.survey.jobs import Request, Task

ItemProgress = Callable[[Any, int, int], object]


class Workers(Protocol):
    def map(self, task: Task, items: Iterable[Any], report: ItemProgress) -> Iterator[tuple[Any, Any]]:
        """Each item with the task's result, as they finish. The result is an error if it killed its workers."""


class ThisProcess:
    def __init__(self, request: Request, predictor: Predictor) -> None:
        self._request, self._predictor = request, predictor

    def map(self, task: Task, items: Iterable[Any], report: ItemProgress) -> Iterator[tuple[Any, Any]]:
        return ((item, task(self._request, self._predictor, item, partial(report, item))) for item in items)


def check_dask() -> None:
    advice = "--devices and --scheduler need Dask: pip install 'stratformer[dask]'."
    require(find_spec("distributed") is not None, advice)


def start_workers(
    request: Request, predictor: Predictor, devices: int, scheduler: str | None, needed: list[Path]
) -> AbstractContextManager[Workers]:
    """`needed` are files that every worker must see."""
    if devices == 1 and scheduler is None:
        return nullcontext(ThisProcess(request, predictor))
    from stratformer.survey.cluster import dask_workers

    return dask_workers(request, devices, scheduler, needed)
