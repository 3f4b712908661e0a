"""Lightning's Trainer, set up for this project's loop."""

import inspect
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from stratformer.checkpoint.format import read_checkpoint_file, write_checkpoint_file
from stratformer.errors import InputError
from stratformer.launch import launched
from stratformer.settings import reject_unknown, require
from stratformer.slots import Slot, own_classes
from stratformer.training.run.build import build_plugin
from stratformer.training.settings import Config, LoopSettings, Settings, without

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")  # the "true" half precisions would round the coordinates too

_REFUSED_ARGUMENTS = {
    "enable_checkpointing": "checkpoint_every_steps",
    "default_root_dir": "run_dir",
    "logger": "the group logger",
    "callbacks": "the group callbacks",
    "plugins": "trainer.precision",
    "gradient_clip_algorithm": "trainer.gradient_clip_val, which limits the norm",
    "reload_dataloaders_every_n_epochs": "data.passes; every epoch has new crops",
    "use_distributed_sampler": "data.scenes_per_step; ranks always get different crops",
    "barebones": "logger=none",
}
_REFUSED_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "WeightAveraging or EMAWeightAveraging, whose weights are validated and saved",
    callbacks.GradientAccumulationScheduler: "trainer.accumulate_grad_batches",
    callbacks.BackboneFinetuning: "+model.freeze=backbone, and then init_from= in a second run",
    callbacks.BatchSizeFinder: "data.batch_points",
    callbacks.LearningRateFinder: "--multirun over optimizer.lr",
    callbacks.OnExceptionCheckpoint: "checkpoint_every_minutes and resume=true",
}


def on_gpu(loop: LoopSettings) -> bool:
    asked = loop.accelerator in ("cuda", "gpu")
    require(
        torch.cuda.is_available() or not asked,
        f"trainer=gpu needs a GPU, and torch {torch.__version__} sees none. "
        "Use trainer=cpu, or run `stratformer doctor` to learn why.",
    )
    return asked or (loop.accelerator == "auto" and torch.cuda.is_available())


def ranks_to_start(loop: LoopSettings) -> int:
    """How many processes the settings ask for; 1 if a launcher has started them."""
    launch, devices = launched(), loop.devices
    count = len(devices) if isinstance(devices, list) else devices
    if count in (-1, "auto"):
        count = None if launch.world_size > 1 or not on_gpu(loop) else torch.cuda.device_count()
    if launch.world_size == 1:
        require(
            loop.num_nodes in (None, 1),
            f"trainer.num_nodes={loop.num_nodes} needs a launcher on each node: "
            f"`srun --nodes={loop.num_nodes} --ntasks-per-node=N stratformer train ...`, or torchrun.",
        )
        return int(count or 1)
    require(
        count in (None, launch.per_node) and loop.num_nodes in (None, launch.nodes),
        f"The launcher started {launch.per_node} process(es) on each of {launch.nodes} node(s), which "
        "trainer.devices or trainer.num_nodes contradicts. Leave them out.",
    )
    return 1


def build_trainer(settings: Settings, **given: Any) -> Trainer:
    """Return this process's Trainer, with the arguments `given` beside those of the config."""
    arguments = without(LoopSettings, settings.config["trainer"])
    for name in arguments.keys() & _REFUSED_ARGUMENTS:
        raise InputError(f"trainer.{name} cannot be set here. Use {_REFUSED_ARGUMENTS[name]}.")
    reject_unknown(arguments, list(inspect.signature(Trainer).parameters), "trainer")
    if own_classes(arguments.get("profiler")):
        arguments["profiler"] = build_plugin(arguments["profiler"], "trainer.profiler")
    kinds = {callbacks.Checkpoint: "enable_checkpointing", callbacks.ProgressBar: "enable_progress_bar"}
    present: dict[str, Any] = {
        name: any(isinstance(one, kind) for one in given.get("callbacks", ())) for kind, name in kinds.items()
    }
    defaults: dict[str, Any] = {"logger": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    try:
        trainer = Trainer(
            **defaults | arguments | present | given,
            **_placement(settings.loop),
            plugins=[_AtomicCheckpointIO(), _Launched()],
            use_distributed_sampler=False,
            check_val_every_n_epoch=None,
        )
    except InputError:
        raise
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer settings cannot be used: {error}") from error
    require(trainer.precision in _PRECISIONS, f"trainer.precision must be one of {', '.join(_PRECISIONS)}.")
    require(trainer.limit_val_batches > 0, "A run ends with a validation. To shorten it, set validation.max_points.")
    require(
        on_gpu(settings.loop) or not arguments.get("sync_batchnorm"),
        "trainer.sync_batchnorm=true needs GPUs: torch has no synchronised BatchNorm for the CPU.",
    )
    # Otherwise, under SLURM, Lightning resumes from any hpc_ckpt_N.ckpt that it finds.
    trainer._checkpoint_connector._user_managed = True
    return trainer


def build_callbacks(config: Config, checkpoints: Path) -> list[Callback]:
    """The user's callbacks. A ModelCheckpoint writes into `checkpoints`, or below it if its names are the run's own."""
    built = []
    for name, section in (config.get("callbacks") or {}).items():
        if not section:
            continue
        key, defaults = f"callbacks.{name}", dict[str, Any]()
        target = Slot(key).locate(section)
        for kind in getattr(target, "__mro__", ()):
            require(
                kind not in _REFUSED_CALLBACKS,
                f"{key}: {kind.__name__} cannot work here. Use {_REFUSED_CALLBACKS.get(kind)}.",
            )
            if kind is callbacks.ModelCheckpoint:
                clashes = section.get("save_last") or section.get("filename") in ("best", "last")
                defaults["dirpath"] = (checkpoints / name if clashes else checkpoints).absolute()
                # Validations follow steps, so they need not meet the end of an epoch.
                defaults["save_on_train_epoch_end"] = bool(section.get("every_n_epochs") and not section.get("monitor"))
        built.append(
            build_plugin({k: v for k, v in section.items() if v is not None or k not in defaults}, key, **defaults)
        )
    require(
        not any(isinstance(one, callbacks.WeightAveraging) for one in built)
        or not any(getattr(one, "save_weights_only", False) for one in built),
        "With save_weights_only, Lightning leaves out the averaged weights. Use `stratformer export` instead.",
    )
    return built


def _placement(loop: LoopSettings) -> dict[str, Any]:
    launch, chosen = launched(), loop.devices if isinstance(loop.devices, list) else None
    device = torch.device("cuda" if on_gpu(loop) else "cpu")
    if launch.world_size == 1:
        return {"accelerator": loop.accelerator, "devices": chosen or 1}
    if device.type == "cuda":
        device = torch.device("cuda", chosen[launch.local_rank] if chosen else launch.gpu(torch.cuda.device_count()))
    # A rank without instances may leave a head unused. The search also keeps DDP's buckets fixed, and with them the
    # order of its sums, which resuming bit for bit needs. Of the devices, a rank uses and may see only its own.
    strategy = DDPStrategy(parallel_devices=[device] * launch.per_node, find_unused_parameters=True)
    return {"accelerator": loop.accelerator, "devices": 1, "num_nodes": launch.nodes, "strategy": strategy}


class _Launched(LightningEnvironment):
    """Tells Lightning what `launch` has found. Its own detectors never run, and it starts no process."""

    creates_processes_externally = True

    def world_size(self) -> int:
        return launched().world_size

    def global_rank(self) -> int:
        return launched().rank

    def local_rank(self) -> int:
        return launched().local_rank

    def node_rank(self) -> int:
        return launched().rank // launched().per_node

    def teardown(self) -> None:
        """The launcher's variables stay."""


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, and reads it weights-only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint_file(path, checkpoint)

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return read_checkpoint_file(path)
