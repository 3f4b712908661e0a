import pytest

from stratformer.training.run.resources import default_threads, default_workers


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("cores", [2, 4, 16, 96])
def test_threads_and_workers_share_the_cores(monkeypatch, cores, on_gpu):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    workers, threads = default_workers(cores, on_gpu), default_threads(cores, on_gpu)
    assert workers + threads == cores and (workers > 0) == (on_gpu or cores > 2)
