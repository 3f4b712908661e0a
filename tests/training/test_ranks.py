"""Two CPU ranks over the loopback interface."""

import signal
import socket
import sys

import pytest
import torch

from stratformer.cli.main import main
from tests.training.runs import (
    FOUR_UNEQUAL_SCENES,
    Watch,
    arguments,
    load,
    metrics,
    run_process,
    same_weights,
    train,
    with_callback,
)
from tests.training.two_ranks import LONG


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    status, output = run_process(*torchrun, "-m", "tests.training.two_ranks", folder)
    assert status == 0, output
    (folder / "output").write_text(output)
    return folder


def steps_of_ranks(run):
    return [torch.load(run / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def names(step):
    return [name for batch in step["batches"] for name in batch.names]


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one_on_the_joined_batch(runs, tmp_path):
    assert train(tmp_path, *FOUR_UNEQUAL_SCENES) == 0
    (joined,), ((first,), (second,)) = Watch.steps, steps_of_ranks(runs / "gradient")
    assert sorted(names(first) + names(second)) == sorted(names(joined))
    assert len({sum(len(batch.xyz) for batch in rank["batches"]) for rank in (first, second)}) == 2
    for rank in (first, second):
        torch.testing.assert_close(rank["outputs"]["loss"], joined["outputs"]["loss"])
        torch.testing.assert_close(rank["gradients"], joined["gradients"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_ranks_take_equal_numbers_of_steps_on_disjoint_samples(runs):
    ranks = steps_of_ranks(runs / "whole")
    samples = {batch.xyz.numpy().tobytes() for steps in ranks for step in steps for batch in step["batches"]}
    assert [len(steps) for steps in ranks] == [6, 6] and len(samples) == 12


@pytest.mark.slow
def test_two_ranks_validate_to_the_scores_of_one(runs, tmp_path):
    assert main(["evaluate", f"checkpoint={runs}/whole/checkpoints/best.ckpt", "split=val", f"run_dir={tmp_path}"]) == 0
    assert len(metrics(tmp_path)["scenes"]) == 3
    for key in ("miou", "ap", "pq", "object_f1", "scenes"):
        assert metrics(runs / "whole")[key] == metrics(tmp_path)[key]


@pytest.mark.slow
def test_two_ranks_resume_bit_for_bit(runs):
    assert [len(steps) for steps in steps_of_ranks(runs / "resumed")] == [3, 3]
    assert same_weights(load(runs / "resumed"), load(runs / "whole"))


@pytest.mark.slow
def test_a_rank_without_instances_labels_finite_values_or_val_scenes_stalls_nobody(runs):
    ranks = steps_of_ranks(runs / "trouble")
    for steps in ranks:
        assert [step["outputs"]["skipped"] for step in steps] == [0, 0, 1, 0]
        torch.testing.assert_close(steps[2]["after"], ranks[0][2]["before"], rtol=0, atol=0)  # DDP spreads its norms
    assert f"statistics on {names(ranks[1][2])[0]}." in (runs / "output").read_text()
    assert len(metrics(runs / "trouble")["scenes"]) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_starts_its_own_ranks_and_a_signal_to_one_stops_both(runs, tmp_path):
    command = arguments(tmp_path, *LONG, "trainer.devices=2", *with_callback("SignalAt", step=3, rank=1))
    batch_script = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    status, output = run_process("-m", "stratformer", *command, **batch_script)
    assert status == 128 + signal.SIGTERM and "Traceback" not in output, output
    weights = {name.removeprefix("model."): tensor for name, tensor in load(tmp_path)["state_dict"].items()}
    torch.testing.assert_close(weights, steps_of_ranks(runs / "whole")[0][3]["after"], rtol=0, atol=0)
