"""The training state in a checkpoint: whose it is, and how Lightning takes it up at any step."""

import json
import os
import time
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from stratformer.checkpoint.format import read_checkpoint_file
from stratformer.settings import require
from stratformer.training.callbacks.checkpointing import BestCheckpoint, Checkpointing
from stratformer.training.config.experiments import upgraded
from stratformer.training.course import Course
from stratformer.training.run.identity import differences, public_settings

KEY = "training"
FORMAT_VERSION = 2
_HERE = "<dirpath>"  # stands in a checkpoint for the folder of a ModelCheckpoint


def read_resumable(path: Path, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Read the checkpoint that a run with `identity` continues from, or say what differs."""
    content = read_checkpoint_file(path)
    require(KEY in content, f"{path} holds no training state. To start from its weights, use init_from= instead.")
    version, before = content[KEY]["format_version"], content[KEY]["identity"]
    require(version <= FORMAT_VERSION, f"{path} was written by a newer stratformer. Upgrade to resume it.")
    if version == 1:
        before = _identity_of_version_1(before, identity)
    changes = "\n".join(differences(before, identity))
    require(
        not changes,
        f"Cannot resume {path}, because the run would change:\n{changes}\n"
        "Restore these, or start a new run_dir from its weights with init_from=.",
    )
    return content


class Resumption(Callback):
    """Stamps checkpoints with the run's identity, keeps paths out of them, and sets Lightning's loop from a step."""

    def __init__(self, identity: Mapping[str, Any], course: Course, metrics: Path) -> None:
        self.identity, self.course, self.metrics = identity, course, metrics
        self._counted_until = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        before, self._counted_until = self._counted_until, time.monotonic()
        pl_module.checkpoint.run["training_seconds"] += self._counted_until - before
        checkpoint[KEY] = {"format_version": FORMAT_VERSION, "identity": self.identity}
        _carry_over(trainer, checkpoint["callbacks"], saving=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if checkpoint[KEY]["format_version"] == 1:
            self._upgrade(trainer, checkpoint)
        _carry_over(trainer, checkpoint["callbacks"], saving=False)
        checkpoint["loops"] = {"fit_loop": _loop_state(checkpoint["global_step"], self.course)}

    def _upgrade(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Version 1 had no scheduler and no ModelCheckpoint."""
        checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
        state = checkpoint["callbacks"][Checkpointing.__qualname__]
        if state["best_step"] is None:
            return
        written = json.loads(self.metrics.read_bytes()) if self.metrics.exists() else {}
        state["scores"] = {name: written.get(name) for name in (*trainer.lightning_module.evaluation.names, "iou")}
        best = next((one for one in trainer.callbacks if isinstance(one, BestCheckpoint)), None)
        if best is None:
            state["best_step"] = state["validated_step"]
        elif state["best_score"] is not None:
            path, score = os.path.join(_HERE, "best.ckpt"), torch.tensor(state["best_score"], dtype=torch.float64)
            paths = {"best_model_path": path, "kth_best_model_path": path, "best_k_models": {path: score}}
            checkpoint["callbacks"][best.state_key] = {**paths, "best_model_score": score}


def _carry_over(trainer: Any, states: dict[str, Any], saving: bool) -> None:
    """Make the callbacks' states independent of where the run lies, and let `max_time` count for each job anew."""
    states.pop(Timer.__qualname__, None)
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.state_key in states:
            folders = (str(callback.dirpath), _HERE) if saving else (_HERE, str(callback.dirpath))
            states[callback.state_key] = _moved(states[callback.state_key], *folders)


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


def _loop_state(step: int, course: Course) -> dict[str, Any]:
    """Lightning's counters just after `step` steps. Its own depend on the hook that saved, and can skip a batch."""

    def counted(begun: int, ended: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

    epoch = max(step - 1, 0) // course.steps_per_epoch
    batches = step - epoch * course.steps_per_epoch
    return {
        "epoch_progress": dict.fromkeys(("total", "current"), counted(epoch + 1, epoch)),
        "epoch_loop.batch_progress": {
            "total": counted(step, step),
            "current": counted(batches, batches),
            "is_last_batch": False,
        },
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {
                "step": {"total": {"ready": step, "completed": step}, "current": {}},
                "zero_grad": {"total": {}, "current": {}},
            }
        },
        # Lightning counts one more for passing over a validation.
        "epoch_loop.state_dict": {"_batches_that_stepped": step - (step % course.validation_interval == 0)},
    }


def _identity_of_version_1(flat: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """It held paths in the clear, and could not know the settings that came later."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda node, section: node.setdefault(section, {}), sections, nested)[name] = value
    later = {key: value for key, value in now.items() if not key.startswith("data.augment.")}
    stored = public_settings(nested)  # a recipe may still set what was then the default
    return later | stored | {key: new for key, new in public_settings(upgraded(nested)).items() if now.get(key) == new}
