"""Tiny training runs, and callbacks that watch or disturb them."""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback

from stratformer.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}

TINY = (
    "experiment=demo",
    "logger=none",
    "threads=1",
    "loader.workers=0",
    "trainer.max_steps=3",
    "data.dataset.train_rooms=4",
    "data.dataset.held_out_rooms=1",
    "data.dataset.density=100",
    "data.voxel_size=0.2",
    "data.crop_points=400",
    "model.backbone.channels=[16,16]",
    "model.backbone.depths=[1,1]",
    "model.backbone.heads=[1,1]",
    "model.backbone.drop_path=0.2",
)
SEMANTIC = ("model=semantic",)


def arguments(run_dir, *overrides):
    return ["train", *TINY, f"run_dir={run_dir}", *overrides]


def train(run_dir, *overrides):
    """Run the command in this process and return its exit status."""
    return main(arguments(run_dir, *overrides))


def with_callback(name, /, **settings):
    """The overrides that add the callback `name` of this module, or one given by its full name."""
    target = name if "." in name else f"tests.training.runs.{name}"
    key = f"+callbacks.{target.rpartition('.')[2]}"
    return [f"{key}._target_={target}", *(f"{key}.{name}={json.dumps(value)}" for name, value in settings.items())]


# One step whose gradient does not depend on how its scenes are shared out.
FOUR_UNEQUAL_SCENES = (
    *("trainer.max_steps=1", "data.scenes_per_step=4", "data.crop_points=2000", "data.batch_points=8000"),
    *("model.backbone.drop_path=0", "loss.lovasz_weight=1", "loss.class_weights=[1,2,3,4,5]"),
    *with_callback("FreezeNorms"),
    *with_callback("Watch"),
)


def load(run_dir, name="last"):
    return torch.load(Path(run_dir, "checkpoints", f"{name}.ckpt"), weights_only=True)


def metrics(run_dir):
    return json.loads(Path(run_dir, "metrics.json").read_text())


def same_weights(first, second):
    ours, theirs = first["state_dict"], second["state_dict"]
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@contextmanager
def process(*command, **environment):
    """Run Python with `command`, and leave neither it nor its children behind."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **LOOPBACK, **environment}
    child = psutil.Popen(
        [sys.executable, *map(str, command)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield child
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*child.children(recursive=True), child]:
                member.kill()
        child.communicate()


def run_process(*command, **environment):
    """Return the exit status and the output."""
    with process(*command, **environment) as child:
        output, _ = child.communicate(timeout=900)
        return child.returncode, output


class Crash(Exception):
    pass


class CrashAt(Callback):
    """Raises in the first call of `hook` at `step`, which like SIGKILL leaves no chance to save."""

    def __init__(self, step, hook="on_train_batch_start"):
        def crash(trainer, *arguments):
            if trainer.global_step == step:
                raise Crash

        setattr(self, hook, crash)


class SignalAt(Callback):
    """Sends a signal to one rank and its loader workers during `step`."""

    def __init__(self, step, name="SIGTERM", rank=0, workers=False):
        self.step, self.signal, self.rank, self.workers = step, getattr(signal, name), rank, workers

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.step and trainer.global_rank == self.rank:
            for child in psutil.Process().children() if self.workers else []:
                child.send_signal(self.signal)
            os.kill(os.getpid(), self.signal)


class Poison(Callback):
    """Makes the features, or only the gradient, of one rank non-finite at the given steps."""

    def __init__(self, steps, rank=0, gradient=False):
        self.steps, self.rank, self.gradient = steps, rank, gradient
        self._hook = None

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self._hook is not None:
            self._hook.remove()
        if trainer.global_step in self.steps and trainer.global_rank == self.rank:
            if self.gradient:
                self._hook = next(pl_module.parameters()).register_hook(lambda gradient: gradient * torch.inf)
            else:
                batch[-1].features[0] = torch.nan


class Unlabel(Callback):
    """Takes the instances of one rank's batches away at step 0, and all labels at step 1."""

    def __init__(self, rank):
        self.rank = rank

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        for part in batch if trainer.global_rank == self.rank and trainer.global_step < 2 else []:
            part.instances.fill_(-1)
            part.labels.fill_(-trainer.global_step)


class Watch(Callback):
    """Keeps, in `steps`, what each step of the latest run in this process saw and did."""

    steps = ()

    def on_train_start(self, trainer, pl_module):
        Watch.steps = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        Watch.steps.append(
            {"batches": batch, "epoch": trainer.current_epoch, "before": _copy(pl_module.model.state_dict())}
        )

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        gradients = {name: p.grad for name, p in pl_module.model.named_parameters() if p.grad is not None}
        Watch.steps[-1] |= {"gradients": _copy(gradients), "lr": optimizer.param_groups[0]["lr"]}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        Watch.steps[-1] |= {"outputs": pl_module.figures | outputs, "after": _copy(pl_module.model.state_dict())}


class MeasureMemory(Callback):
    """Keeps, in `readings`, the live tensors' count and the process's bytes after the validations at `steps`."""

    readings = ()

    def __init__(self, steps):
        self.steps, MeasureMemory.readings = steps, []

    def on_validation_end(self, trainer, pl_module):
        if trainer.global_step in self.steps:
            gc.collect()
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
            MeasureMemory.readings.append((tensors, psutil.Process().memory_info().rss))


class FreezeNorms(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        for module in pl_module.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.eval()


def _copy(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
