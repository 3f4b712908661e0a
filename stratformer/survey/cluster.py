"""Runs jobs on Dask: on workers that we start here, or on a running cluster with shared storage."""

from __future__ import annotations

import ctypes
import logging
import os
import platform
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
import torch

import stratformer
from stratformer._files import digest, handling, remove_unfinished
from stratformer.checkpoint.format import checkpoint_hash
from stratformer.errors import InputError
from stratformer.inference.predictor import Predictor
from stratformer.settings import require
from stratformer.survey.jobs import Request, Task
from stratformer.survey.workers import ItemProgress

_SECONDS_WITHOUT_WORKERS = 30
_MODELS_KEPT = 2  # on a worker, so that two runs can share a cluster
_MALLOC_OPTIONS = {-1: 64 << 20, -3: 32 << 20}  # the thresholds of trimming and mapping, as far as glibc raises them
_predictors: dict[str, Predictor] = {}
_loading = threading.Lock()


@contextmanager
def dask_workers(request: Request, devices: int, scheduler: str | None, needed: list[Path]) -> Iterator[DaskWorkers]:
    with ExitStack() as cleanup:
        cleanup.enter_context(handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number)))
        address = scheduler or cleanup.enter_context(_local_cluster(devices))
        try:
            client = cleanup.enter_context(distributed.Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}: {error}. Give its tcp://HOST:PORT.") from error
        if not client.nthreads():
            warnings.warn(f"The scheduler at {scheduler} has no worker yet. Waiting for one.", stacklevel=1)
            client.wait_for_workers(1)
        yield DaskWorkers(client, request, needed)


class DaskWorkers:
    """Gives out only as many items as there are threads, so that one that kills a worker takes no others with it."""

    def __init__(self, client: Any, request: Request, needed: list[Path]) -> None:
        self._client, self._request, self._needed = client, request, [str(path) for path in needed]
        self._checked: set[str] = set()
        self._last_seen = time.monotonic()
        self._points: dict[str, tuple[int, int]] = {}
        self._count_threads()
        client.register_plugin(_Housekeeping(), name="stratformer")
        client.subscribe_topic(request.run, lambda event: self._points.update([event[1]]))

    def map(self, task: Task, items: Iterable[Any], report: ItemProgress) -> Iterator[tuple[Any, Any]]:
        waiting, news = iter(items), threading.Event()
        running: dict[Any, Any] = {}
        while True:
            threads = self._count_threads()
            while len(running) < max(threads, 1) and (item := next(waiting, None)) is not None:
                key = f"{task.__name__}-{uuid.uuid4().hex}"
                running[future := self._client.submit(_Call(task, self._request, item, key), key=key)] = item
                future.add_done_callback(lambda _: news.set())
            if not running:
                return
            if time.monotonic() - self._last_seen > _SECONDS_WITHOUT_WORKERS:
                yield from ((item, ChildProcessError("no worker outlived it.")) for item in running.values())
                raise ChildProcessError("No worker is left. Start some, and go on with --skip-finished.")
            news.wait(0.5)
            news.clear()
            for future, item in list(running.items()):
                report(item, *self._points.pop(future.key, (0, 0)))
                with suppress(distributed.TimeoutError):  # A result can die with its worker.
                    if future.done():
                        result = _result(future)
                        yield running.pop(future), result

    def _count_threads(self) -> int:
        threads = self._client.nthreads()
        if threads:
            self._last_seen = time.monotonic()
        if new := [address for address in threads if address not in self._checked]:
            self._checked.update(new)
            self._check(new)
        return int(sum(threads.values()))

    def _check(self, addresses: list[str]) -> None:
        version, needed = stratformer.__version__, self._needed

        def problem() -> str | None:  # Nested, so that it travels as code to a worker that lacks this module.
            try:
                import stratformer.survey.jobs
            except ImportError as error:
                return f"lacks this version of stratformer ({error}). Install {version} there"
            if stratformer.__version__ != version:
                return f"has stratformer {stratformer.__version__}, not {version}. Install the same there"
            unseen = [path for path in needed if not os.path.exists(path)]
            return f"cannot see {unseen[0]}. All machines need the files under the same paths" if unseen else None

        for address, answer in self._client.run(problem, workers=addresses, on_error="ignore").items():
            require(not answer, f"The worker {address} {answer}.")


class _Stopped(BaseException):
    """Nobody waits for this task any more. It is no Exception, so that no record calls it a failure."""


class _Call:
    """A task with its arguments, kept from Dask's search for keys and futures in them."""

    def __init__(self, task: Task, request: Request, item: Any, key: str) -> None:
        self._task, self._request, self._item, self._key = task, request, item, key

    def __call__(self) -> tuple[Any, list[str]] | None:
        with warnings.catch_warnings(record=True) as caught, suppress(_Stopped):
            result = self._task(self._request, _predictor(self._request), self._item, self._report)
            return result, [str(warning.message) for warning in caught]
        return None

    def _report(self, done: int, total: int) -> None:
        worker = distributed.get_worker()
        if getattr(worker.state.tasks.get(self._key), "state", "cancelled") == "cancelled":
            raise _Stopped
        if total:
            worker.log_event(self._request.run, (self._key, (done, total)))


class _Housekeeping(distributed.WorkerPlugin):
    idempotent = True

    def setup(self, worker: Any) -> None:
        # Dask's default makes glibc hand back every large array, which the next one then faults in page by page.
        if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536" and platform.libc_ver()[0] == "glibc":
            for option, value in _MALLOC_OPTIONS.items():
                ctypes.CDLL(None).mallopt(option, value)

    def teardown(self, worker: Any) -> None:
        remove_unfinished()


class _LocalWorker(distributed.WorkerPlugin):
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def setup(self, worker: Any) -> None:
        os.environ["LOCAL_RANK"] = str(worker.name)  # It picks the GPU.
        torch.set_num_threads(self._threads)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us too, but the command ends us in order.


def _result(future: Any) -> Any:
    try:
        result, messages = future.result(timeout=5)
    except distributed.KilledWorker as error:
        deaths = error.allowed_failures + 1
        return ChildProcessError(f"{deaths} workers died on it. If memory ran out, lower --tile-points.")
    for message in messages:
        warnings.warn(message, stacklevel=1)
    return result


def _predictor(request: Request) -> Predictor:
    """A worker loads the model once."""
    key = digest([request.recipe["model"], request.settings])
    with _loading:
        if key not in _predictors:
            same = checkpoint_hash(request.checkpoint) == request.recipe["model"]
            require(same, f"The worker {distributed.get_worker().address} finds another model at {request.checkpoint}.")
            sys.path.extend(folder for folder in request.import_from if folder not in sys.path)
            for old in list(_predictors)[: 1 - _MODELS_KEPT]:
                del _predictors[old]
            _predictors[key] = Predictor(request.checkpoint, **request.settings)
        return _predictors[key]


@contextmanager
def _local_cluster(devices: int) -> Iterator[Any]:
    """On the loopback, with keys of its own: a Dask port runs the code of whoever reaches it."""
    # Dask's own variables would allow one thread, and its profiler interrupts the work every 10 ms.
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}, "distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=devices,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=None,
            silence_logs=logging.CRITICAL,
            plugins=[_LocalWorker(max(1, torch.get_num_threads() // devices))],
        ) as cluster,
    ):
        yield cluster
