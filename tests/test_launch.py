"""Each launcher, by the variables that it sets."""

import os
import socket
from contextlib import ExitStack

import pytest
from lightning.pytorch.utilities import rank_zero_only

from stratformer.errors import InputError
from stratformer.launch import Launch, cores, launched, process_group
from tests.training.runs import SEMANTIC, load, metrics, process, train

BATCH_SCRIPT = {"SLURM_JOB_ID": "12", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def srun(rank, local, tasks, nodes):
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes, "SLURM_STEP_ID": 0}
    task = {"SLURM_NTASKS": tasks, "SLURM_PROCID": rank, "SLURM_LOCALID": local}
    return {name: str(value) for name, value in (BATCH_SCRIPT | step | task).items()}


@pytest.fixture
def under(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # Lightning keeps a Trainer's rank for the whole process
    return lambda variables: monkeypatch.setattr(os, "environ", {**os.environ, **variables})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Launch()),
        (BATCH_SCRIPT, Launch()),
        (srun(5, 1, 8, 2), Launch(5, 8, 1, 4)),
        (srun(3, 3, 5, 2), Launch(3, 5, 3, 4)),  # unequal nodes
        (srun(1, 1, 2, 1) | {"SLURM_JOB_NAME": "interactive"}, Launch(1, 2, 1, 2)),
        ({"RANK": "1", "WORLD_SIZE": "3"}, Launch(1, 3, 1, 3)),
        (
            srun(1, 0, 2, 2) | {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"},
            Launch(6, 8, 2, 4),
        ),
    ],
)
def test_the_rank_is_found(under, variables, expected):
    under(variables)
    assert launched() == expected and cores() >= 1


def test_a_task_that_sees_one_gpu_takes_it():
    assert (Launch(3, 4, 3, 4).gpu(visible=1), Launch(3, 4, 3, 4).gpu(visible=4)) == (0, 3)


@pytest.mark.parametrize("rank", ["2", "-1", "first"])
def test_an_impossible_rank_is_refused(under, rank):
    under({"RANK": rank, "WORLD_SIZE": "2"})
    with pytest.raises(InputError, match="rank"):
        launched()


@pytest.mark.parametrize(
    ("variables", "overrides", "remedy"),
    [
        (srun(0, 0, 8, 2), ["trainer.devices=1"], "4 process(es) on each of 2 node(s)"),
        (srun(1, 1, 2, 1), ["--multirun"], "submitit_slurm"),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": ""}, [], "torchrun --nproc-per-node=2"),
    ],
)
def test_what_cannot_work_is_refused_at_once(under, tmp_path, capsys, variables, overrides, remedy):
    under(variables)
    assert train(tmp_path, *overrides) == 2
    assert remedy in capsys.readouterr().err


def test_a_batch_script_trains_as_one_process(under, tmp_path):
    under(BATCH_SCRIPT)
    assert train(tmp_path, *SEMANTIC) == 0
    assert load(tmp_path)["stratformer"]["run"]["ranks"] == 1


TRAIN_AND_EVALUATE = """
import os, sys
from tests.training.runs import SEMANTIC, TINY, main

os.chdir(sys.argv[1])
for run, port in zip(("demo", "demo-2"), sys.argv[2:]):
    os.environ["MASTER_PORT"] = port
    assert main(["train", *TINY, *SEMANTIC, "data.dataset.held_out_rooms=3", "logger=csv"]) == 0
    assert main(["evaluate", f"checkpoint=runs/{run}/checkpoints/best.ckpt", f"run_dir=runs/{run}/val"]) == 0
    slurm = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("SLURM")}
    os.environ.update(RANK=slurm.get("SLURM_PROCID", ""), WORLD_SIZE="2")
"""


@pytest.mark.slow
def test_srun_inside_salloc_and_plain_variables_train_and_evaluate(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [free.getsockname()[1] for free in (one, other)]
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(
                process(
                    "-c", TRAIN_AND_EVALUATE, tmp_path, *ports, **srun(rank, rank, 2, 1), SLURM_JOB_NAME="interactive"
                )
            )
            for rank in range(2)
        ]
        for task in tasks:
            output, _ = task.communicate(timeout=600)
            assert task.returncode == 0, output
    runs = sorted((tmp_path / "runs").iterdir())
    assert [run.name for run in runs] == ["demo", "demo-2"]
    for run in runs:
        assert load(run)["stratformer"]["run"]["ranks"] == 2
        assert metrics(run / "val")["scenes"] == metrics(run)["scenes"] and len(metrics(run)["scenes"]) == 3


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a1,a[2-3]", "a1"), ("r[1-2]n[7,8]", "r1n7")]
)
def test_ranks_on_several_nodes_meet_at_the_first(under, monkeypatch, nodes, first):
    under(srun(rank=1, local=0, tasks=2, nodes=2) | {"SLURM_STEP_NODELIST": nodes})
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    monkeypatch.setattr("torch.distributed.destroy_process_group", lambda: None)
    with process_group():
        assert os.environ["MASTER_ADDR"] == first
