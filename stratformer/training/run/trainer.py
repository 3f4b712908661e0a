"""Lightning's Trainer, set up for this project's loop."""

import inspect
import os
from pathlib import Path
from typing import Any

import hydra.utils
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from stratformer._files import atomic_path
from stratformer._settings import reject_unknown, require_choice
from stratformer.checkpoint.format import read_checkpoint_file
from stratformer.errors import InputError
from stratformer.training.ranks import launched_layout
from stratformer.training.run.build import check_arguments, locate
from stratformer.training.settings import Config, lightning_arguments

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")  # the "true" half precisions would round the coordinates too

# Data, validation, checkpoints and progress have settings of their own.
_FIXED: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "max_epochs": 1,
    "limit_val_batches": 0,
    "check_val_every_n_epoch": None,
    "val_check_interval": 1,
}
_REPLACED_BY = {
    "limit_train_batches": "trainer.max_steps",
    "fast_dev_run": "trainer.max_steps",
    "overfit_batches": "trainer.max_steps",
    "limit_val_batches": "validation.max_points",
    "val_check_interval": "validation.every_steps",
    "check_val_every_n_epoch": "validation.every_epochs",
    "enable_checkpointing": "checkpoint_every_steps",
    "default_root_dir": "run_dir",
    "logger": "logger",
    "callbacks": "callbacks",
}


def build_trainer(config: Config) -> Trainer:
    """Return a Trainer without loggers or callbacks of the run. It knows its rank, and has started no process yet."""
    arguments = lightning_arguments(config)
    _check(arguments)
    devices, nodes = launched_layout() or (1, 1)
    arguments["devices"] = devices if arguments["devices"] is None else arguments["devices"]
    arguments["num_nodes"] = nodes if arguments["num_nodes"] is None else arguments["num_nodes"]
    plugins = [AtomicCheckpointIO(), *_cluster_environment()]
    try:
        trainer = Trainer(**arguments, **_FIXED, plugins=plugins)
        if trainer.world_size > 1 and arguments.get("strategy", "auto") in ("auto", "ddp"):
            # A rank without instances may leave a head unused. The search also keeps DDP's buckets fixed, and with
            # them the order of its sums, which resuming bit for bit needs.
            strategy = DDPStrategy(find_unused_parameters=True)
            trainer = Trainer(**{**arguments, "strategy": strategy}, **_FIXED, plugins=plugins)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer settings cannot be used: {error}") from error
    _check_outcome(trainer, arguments)
    return trainer


def build_callbacks(config: Config) -> list[Callback]:
    return [
        build_plugin(section, f"callbacks.{name}")
        for name, section in (config.get("callbacks") or {}).items()
        if section
    ]


def build_plugin(section: Config, key: str, **given: Any) -> Any:
    """Instantiate a callback or logger, with whatever objects its section nests."""
    check_arguments(locate(section, key), [name for name in section if not name.startswith("_")], key)
    try:
        return hydra.utils.instantiate(section, _convert_="all", _partial_=True)(**given)
    except (hydra.errors.InstantiationException, MisconfigurationException, ImportError, TypeError) as error:
        raise InputError(f"{key} cannot be built: {error}") from error


def _cluster_environment() -> list[Any]:
    if not SLURMEnvironment.detect() or torch.distributed.is_torchelastic_launched():
        return []
    # A job of one task starts its own ranks. Lightning's requeueing would resume past every check, so it is off.
    return [SLURMEnvironment(auto_requeue=False) if int(os.environ["SLURM_NTASKS"]) > 1 else LightningEnvironment()]


def _check(arguments: dict[str, Any]) -> None:
    for name in arguments:
        if name in _REPLACED_BY:
            raise InputError(f"trainer.{name} has no effect here. Use {_REPLACED_BY[name]}.")
    known = [
        name for name in inspect.signature(Trainer.__init__).parameters if name not in (*_FIXED, "self", "plugins")
    ]
    reject_unknown(arguments, known, "trainer.")
    if arguments["accelerator"] in ("cuda", "gpu") and not torch.cuda.is_available():
        raise InputError(
            f"trainer=gpu needs a GPU, and torch {torch.__version__} sees none. "
            "Use trainer=cpu, or run `stratformer doctor` to learn why."
        )


def _check_outcome(trainer: Trainer, arguments: dict[str, Any]) -> None:
    require_choice("trainer.precision", trainer.precision, _PRECISIONS)
    if (layout := launched_layout()) and layout != (trainer.num_devices, trainer.num_nodes):
        raise InputError(
            f"The launcher started {layout[0]} process(es) on each of {layout[1]} node(s), but trainer.devices and "
            f"trainer.num_nodes give {trainer.num_devices} and {trainer.num_nodes}. Leave them out."
        )
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy) and getattr(strategy, "_start_method", None) != "popen":
        raise InputError(f"trainer.strategy={arguments.get('strategy')} is not supported. Use ddp, or leave it out.")
    if arguments.get("sync_batchnorm") and strategy.root_device.type == "cpu":
        raise InputError("trainer.sync_batchnorm=true needs GPUs: torch has no synchronised BatchNorm for the CPU.")


class AtomicCheckpointIO(CheckpointIO):
    """Writes a checkpoint whole or not at all, and reads it weights-only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a full disk behind an error of its zip writer
                if isinstance(error.__context__, OSError):
                    raise OSError(f"Cannot write {path}: {error.__context__.strerror}.") from error
                raise

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint_file(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
