"""One training run, from a composed config to its files."""

import json
import logging
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from stratformer._files import write_text
from stratformer._settings import require_choice
from stratformer.data.setup import DataSetup
from stratformer.ops.attention.backends import choose_backend
from stratformer.training.callbacks.checkpointing import INSTANCE_SCORES, SEMANTIC_SCORES, Checkpointing
from stratformer.training.callbacks.dashboard import Dashboard
from stratformer.training.callbacks.interruption import StopSignal
from stratformer.training.callbacks.progress import Progress
from stratformer.training.callbacks.tracking import Guard, GuardedLogger, Monitor
from stratformer.training.datamodule import steps_per_epoch
from stratformer.training.finetuning import load_pretrained
from stratformer.training.run import resuming
from stratformer.training.run.build import build_checkpoint, build_criterion, instantiate, locate
from stratformer.training.run.console import console
from stratformer.training.run.failures import explain_failures
from stratformer.training.run.folder import RunFolder, default_folder
from stratformer.training.run.provenance import provenance
from stratformer.training.run.resources import cores_per_rank, default_threads, default_workers
from stratformer.training.run.trainer import build_callbacks, build_plugin, build_trainer
from stratformer.training.run.wandb_run import WandbLogger, new_address, start_run
from stratformer.training.settings import Config, Settings

log = logging.getLogger(__name__)

FACTS_FORMAT_VERSION = 1
_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def train(config: Config, name: str = "run") -> None:
    """Train as `config` says and print the scores. `name` names the run's folder if the config gives none.

    With several devices, Lightning starts the other ranks by running this process's command line again.
    """
    with console() as handler, explain_failures(), ExitStack() as cleanup:
        run = _Run(config, name)
        if not run.trainer.is_global_zero:
            handler.setLevel(logging.ERROR)
        run.prepare(cleanup)
        run.fit(cleanup)


class _Run:
    """Everything that can be wrong with the config shows in the constructor, and with the data in `prepare`."""

    def __init__(self, config: Config, name: str) -> None:
        self.config = config
        self.settings = settings = Settings.from_config(config)
        self.trainer = build_trainer(config)
        self.name, self.folder = name, RunFolder(settings.run.run_dir or ".")
        if self.trainer.is_global_zero and settings.run.run_dir:
            self.folder.check(settings.run.resume)
        self.data = DataSetup(config["data"])
        torch.manual_seed(settings.run.seed)
        self.checkpoint = build_checkpoint(config, self.data)
        self.criterion = build_criterion(config, self.checkpoint)
        self.callbacks = build_callbacks(config)
        scores = SEMANTIC_SCORES + INSTANCE_SCORES * self.checkpoint.is_panoptic
        require_choice("validation.monitor", settings.validation.monitor, scores)

    def prepare(self, cleanup: ExitStack) -> None:
        """Check and prepare the data, then take up the folder's run or start a new one."""
        settings, trainer = self.settings, self.trainer
        self._share_cores(cleanup)
        self.samples = self.data.prepare(settings.run.seed)
        self.validation = self.data.validation(settings.validation.max_points)
        self.plan = self.samples.plan(trainer.world_size, settings.loop.accumulate_grad_batches)
        self.steps_per_epoch = steps_per_epoch(self.plan)
        self.total_steps = settings.loop.max_steps or (settings.loop.max_epochs or 1) * self.steps_per_epoch
        self.checkpoint.statistics = self.samples.statistics
        self.identity = resuming.run_identity(self.config, trainer.world_size, self._data_summary())
        if not settings.run.run_dir and (trainer.is_global_zero or settings.run.resume):
            self.folder = RunFolder(default_folder(self.name, settings.run.resume))
        self.resumed = settings.run.resume and self.folder.last.exists()
        self.checkpoint.run = self._facts(self._choose_start())
        if trainer.is_global_zero:
            cleanup.enter_context(self.folder.claimed(self.resumed))
            self._write_records()

    def fit(self, cleanup: ExitStack) -> None:
        settings, trainer, config = self.settings, self.trainer, self.config
        module = instantiate(config["module"], "module", self.checkpoint, self.criterion, settings, self.total_steps)
        datamodule = locate(config["loader"], "loader")(
            self.samples, self.plan, self.checkpoint.model.geometry_builder, self.total_steps, self.loader
        )
        monitor, stop = Monitor(settings.loop.log_every_n_steps, self.steps_per_epoch), StopSignal()
        saver = Checkpointing(self.folder, self.validation, settings, self.total_steps, self.steps_per_epoch, stop)
        state = {"format_version": resuming.FORMAT_VERSION, "identity": self.identity}
        stamp = LambdaCallback(on_save_checkpoint=lambda _, __, content: content.update({resuming.KEY: state}))
        callbacks: list[Callback] = [stop, stamp, monitor]
        if trainer.is_global_zero:
            self._describe()
            callbacks += self._start_loggers(cleanup)
            if settings.loop.enable_progress_bar:
                callbacks.append(Progress(monitor, self.total_steps))
        trainer.callbacks += [*callbacks, *self.callbacks, saver]  # type: ignore[attr-defined]
        trainer.fit(module, datamodule=datamodule, ckpt_path=self.folder.last if self.resumed else None)
        if trainer.is_global_zero:
            self._conclude(saver)

    def _share_cores(self, cleanup: ExitStack) -> None:
        cores = cores_per_rank(self.trainer.num_devices)
        on_gpu = self.trainer.strategy.root_device.type != "cpu"
        self.loader = self.settings.loader
        if self.loader.workers is None:
            self.loader = replace(self.loader, workers=default_workers(cores, on_gpu))
        self.threads = self.settings.run.threads or default_threads(cores, on_gpu)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        # Lightning's launcher sets a count of its own.
        self.callbacks.append(LambdaCallback(on_fit_start=lambda *_: torch.set_num_threads(self.threads)))

    def _choose_start(self) -> dict[str, Any]:
        """Check the checkpoint to resume, or load the one to fine-tune. Return the facts of a resumed run."""
        if self.resumed:
            content = resuming.read_resumable(self.folder.last, self.identity)
            log.info("Resuming %s from step %d.", self.folder.path, content["global_step"])
            earlier: dict[str, Any] = content["stratformer"]["run"]
            if earlier["threads"] != self.threads:
                log.warning("Sums will round differently than before, unless you set threads=%d.", earlier["threads"])
            return earlier
        if self.settings.run.resume:
            log.info("%s holds no checkpoint yet, so the run starts at step 0.", self.folder.path)
        if self.settings.run.init_from:
            load_pretrained(self.checkpoint, self.settings.run.init_from)
        return {}

    def _data_summary(self) -> dict[str, Any]:
        names = "\n".join(scene.name for scene in self.validation.scenes)
        return {
            "training points per class": list(self.samples.statistics["label_counts"]),
            "steps per epoch": self.steps_per_epoch,
            "validation scenes": f"{len(self.validation.scenes)} (checksum {zlib.crc32(ascii(names).encode()):08x})",
        }

    def _facts(self, earlier: dict[str, Any]) -> dict[str, Any]:
        device = self.trainer.strategy.root_device
        backend = choose_backend("auto", device, _AUTOCAST_TYPES.get(self.trainer.precision, torch.float32))
        address = earlier.get("wandb")
        if self.settings.wandb and not address:
            address = new_address(self.settings.wandb, self.folder.path.resolve().name)
        facts = {"seed": self.settings.run.seed, **provenance(), "backend": backend.name, "device": device.type}
        return {**facts, "ranks": self.trainer.world_size, "threads": self.threads, "wandb": address}

    def _write_records(self) -> None:
        config = {**self.config, "run_dir": str(self.folder.path)}
        write_text(self.folder.config, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
        facts = {"format_version": FACTS_FORMAT_VERSION, **self.checkpoint.run}
        write_text(self.folder.facts, json.dumps(facts, indent=2) + "\n")

    def _describe(self) -> None:
        facts, model = self.checkpoint.run, self.checkpoint.model
        parameters = sum(parameter.numel() for parameter in model.parameters())
        log.info(
            f"Training a {type(model).__name__} of {parameters:,} parameters for {self.total_steps:,} steps "
            f"({self.total_steps / self.steps_per_epoch:,.1f} epochs) into {self.folder.path}\n"
            f"attention backend: {facts['backend']}; device: {facts['ranks']} x {facts['device']}; "
            f"precision: {self.trainer.precision}; threads: {self.threads}; loader workers: {self.loader.workers}"
        )
        if self.settings.run.compile:
            log.info("The first step compiles the model, which can take minutes.")
        if self.validation.note:
            log.info("%s", self.validation.note)

    def _start_loggers(self, cleanup: ExitStack) -> list[Callback]:
        """Give the trainer its loggers, and return the callbacks that go with them."""
        sections = {name: section for name, section in (self.config.get("logger") or {}).items() if section}
        loggers = [
            build_plugin(section, f"logger.{name}", save_dir=str(self.folder.path))
            for name, section in sections.items()
            if name != "wandb"
        ]
        callbacks: list[Callback] = []
        if wandb := self.settings.wandb:
            with Guard()("Starting W&B"):
                run = start_run(
                    self.checkpoint.run["wandb"], self.folder.path, wandb.mode, job_type="train", tags=wandb.tags
                )
                cleanup.enter_context(_finishing(run))
                loggers.append(WandbLogger(run))
                callbacks.append(Dashboard(loggers[-1], self.folder.best if wandb.upload_best else None))
        self.trainer.loggers = [GuardedLogger(logger) for logger in loggers]
        for logger in self.trainer.loggers:
            logger.log_hyperparams({**self.config, "run": self.checkpoint.run})
        return callbacks

    def _conclude(self, saver: Checkpointing) -> None:
        last = self.settings.validation.report == "last"
        path, step = (self.folder.last, saver.validated_step) if last else (self.folder.best, saver.best_step)
        print(
            f"\nValidation scores of {path} (step {step}):\n\n{saver.table}\n\nThey are also in {self.folder.metrics}"
        )


@contextmanager
def _finishing(run: Any) -> Iterator[None]:
    try:
        yield
    finally:
        failed = sys.exc_info()[0] is not None
        with Guard()("Finishing the W&B run"):
            run.finish(exit_code=int(failed))
