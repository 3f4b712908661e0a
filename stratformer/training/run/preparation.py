"""From checked settings to all that a run needs: its model, its data, its folder and the weights it starts from."""

import json
import logging
import os
import zlib
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
import yaml

from stratformer._files import write_text
from stratformer.data.setup import DataSetup
from stratformer.errors import InputError
from stratformer.evaluation.scenes import new_evaluation
from stratformer.launch import cores
from stratformer.ops.attention.backends import choose_backend
from stratformer.ranks import gather_lists
from stratformer.settings import require
from stratformer.slots import Slot
from stratformer.training.course import Course
from stratformer.training.finetuning import load_pretrained
from stratformer.training.optimisation import build_optimisation
from stratformer.training.run.build import build_checkpoint, build_criterion
from stratformer.training.run.folder import RunFolder, default_folder
from stratformer.training.run.identity import public_settings
from stratformer.training.run.provenance import provenance
from stratformer.training.run.resources import default_threads, default_workers
from stratformer.training.run.resuming import read_resumable
from stratformer.training.run.trainer import build_callbacks, build_trainer
from stratformer.training.settings import Settings

log = logging.getLogger(__name__)

FACTS_FORMAT_VERSION = 1
_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Run:
    """What can be wrong with the config shows in the constructor, and with the data in `prepare`. Neither writes.

    Attributes:
        trainer: Says what the trainer settings mean. It never trains, as it does not know the run's course.
        resumed_step: The step of the checkpoint that the run continues from, if any.
        starts_trained: Whether `init_from` gave every weight.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, config = settings, settings.config
        self.trainer: Any = build_trainer(settings)
        self.writes = not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        self.folder = RunFolder(settings.run.run_dir or ".")
        if settings.run.run_dir and self.writes:
            self.folder.check(settings.run.resume)
        self.resumed_step: int | None = None
        self.starts_trained = False
        self.data = DataSetup(config["data"])
        torch.manual_seed(settings.run.seed)
        self.checkpoint = build_checkpoint(config, self.data)
        self.criterion = build_criterion(config, self.checkpoint)
        names, monitor = new_evaluation(self.checkpoint).names, settings.validation.monitor
        require(monitor in names, f"validation.monitor={monitor} is not one of this model's {', '.join(names)}.")
        build_optimisation(self.checkpoint.model, self.criterion, settings, total_steps=100, fused=False)
        build_callbacks(config, self.folder.last.parent)
        Slot("module").locate(config["module"])
        self.loader_class = Slot("loader").locate(config["loader"])

    def prepare(self, cleanup: ExitStack) -> None:
        settings, trainer, data = self.settings, self.trainer, self.data
        on_gpu = trainer.strategy.root_device.type != "cpu"
        self.loader = settings.loader
        if self.loader.workers is None:
            self.loader = replace(self.loader, workers=default_workers(cores(), on_gpu))
        self.threads = settings.run.threads or default_threads(cores(), on_gpu)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        self.samples = data.prepare(settings.run.seed)
        self.validation = data.validation(settings.validation.max_points)
        self.plan = self.samples.plan(trainer.world_size, settings.loop.accumulate_grad_batches)
        self.course = Course.of(settings, self.plan, trainer)
        facts = {"settings": public_settings(settings.config), "training_seconds": 0.0}
        self.checkpoint = replace(self.checkpoint, **data.for_checkpoint(), trained_on=data.trained_on, run=facts)
        names = "\n".join(scene.name for scene in self.validation.scenes)
        self.identity = public_settings(settings.config) | {
            "hash of the train and val scans": data.fingerprint,
            "number of ranks": trainer.world_size,
            "training points per class": list(self.samples.statistics["label_counts"]),
            "steps per epoch": self.course.steps_per_epoch,
            "validation scenes": f"{len(self.validation.scenes)} (checksum {zlib.crc32(ascii(names).encode()):08x})",
        }

    def start(self, name: str, cleanup: ExitStack) -> None:
        """Take up the folder's run or start a new one, and write down what it is."""
        run, first = self.settings.run, self.trainer.is_global_zero
        may_resume, found = run.resume and self.writes, False
        if not may_resume:
            self._start_anew()  # before there is a folder, as `init_from` may be refused
        if self.writes:
            if first:
                self.folder = RunFolder(run.run_dir or default_folder(name, run.resume))
                cleanup.enter_context(self.folder.claimed(run.resume))
            self.folder, found = gather_lists([(self.folder, self.folder.last.exists())])[0]
        if found:
            self._resume()
        elif may_resume:
            log.info("%s holds no checkpoint yet, so the run starts at step 0.", self.folder.path)
            self._start_anew()
        self.facts = self._facts(self.checkpoint.run.get("wandb"))
        self.checkpoint.run |= self.facts
        if first and self.writes:
            facts = {"format_version": FACTS_FORMAT_VERSION, **self.facts}
            write_text(self.folder.facts, json.dumps(facts, indent=2) + "\n")
            config = {**self.settings.config, "run_dir": str(self.folder.path)}
            write_text(self.folder.config, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))

    def _start_anew(self) -> None:
        run = self.settings.run
        frozen = self.checkpoint.model.is_frozen
        require(
            run.init_from or not frozen,
            "model.freeze keeps the backbone as it is. Give it weights: init_from=FILE.",
        )
        if run.init_from:
            self.starts_trained = load_pretrained(self.checkpoint, run.init_from, run.allow_import)
            if self.starts_trained:
                self.checkpoint.run["finetuning"] = asdict(self.settings.finetuning)
            known = set(self.checkpoint.trained_on)
            if seen := [scene.location for scene in self.validation.scenes if scene.content_hash in known]:
                raise InputError(
                    f"{run.init_from} or one of its ancestors was trained on {len(seen)} of the val scans, such as "
                    f"{seen[0]}, so their score is no held-out one. Move them to train, and validate on others."
                )

    def _resume(self) -> None:
        content = read_resumable(self.folder.last, self.identity)
        self.resumed_step, earlier = content["global_step"], content["stratformer"]
        log.info("Resuming %s from step %d.", self.folder.path, self.resumed_step)
        if (threads := earlier["run"]["threads"]) != self.threads:
            log.warning("Sums will round differently than before, unless you set threads=%d.", threads)
        checkpoint = self.checkpoint
        checkpoint.run, checkpoint.lineage = checkpoint.run | earlier["run"], earlier["lineage"]
        checkpoint.trained_on = earlier["trained_on"] or checkpoint.trained_on
        optimised = sum(len(group["params"]) for group in content["optimizer_states"][0]["param_groups"])
        if optimised == sum(parameter.requires_grad for parameter in checkpoint.model.parameters()):
            self.criterion.requires_grad_(False)  # as it was in a run of the first release

    def _facts(self, address: dict[str, Any] | None) -> dict[str, Any]:
        """Checkpoints hold these, so the W&B address leaves out the entity, the project and the folder's name."""
        trainer, wandb = self.trainer, self.settings.wandb
        device = trainer.strategy.root_device
        backend = choose_backend("auto", device, _AUTOCAST_TYPES.get(trainer.precision, torch.float32))
        if wandb or address:
            run_id = address["id"] if address else os.environ.get("WANDB_RUN_ID") or os.urandom(4).hex()
            group = (wandb and wandb.group) or os.environ.get("WANDB_RUN_GROUP") or f"run-{run_id}"
            address = {"id": run_id, "group": group}
        facts = {"seed": self.settings.run.seed, **provenance(), "backend": backend.name, "device": device.type}
        return {**facts, "ranks": trainer.world_size, "threads": self.threads, "wandb": address}
