"""The LightningModule: one optimiser step over all of a step's batches, on all ranks."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from stratformer.checkpoint.format import Checkpoint
from stratformer.errors import InputError
from stratformer.evaluation.scores import Evaluation
from stratformer.structures.batch import PointBatch
from stratformer.training.callbacks.panels import SceneView
from stratformer.training.optimisation import Schedule, build_optimizer
from stratformer.training.ranks import gather_lists, sum_over_ranks
from stratformer.training.settings import Settings

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20  # float16 training overflows up to 16 times while its loss scale settles
_MOST_NAMED_SCENES = 8


class SegmentationModule(LightningModule):
    """Trains a semantic or panoptic model.

    A step takes a list of batches. Each loss term is divided by its count over all of them and over all ranks, so the
    gradient is that of the joined batch however unequal its parts are. A step whose loss, gradient or norm statistics
    are not finite changes nothing.

    Args:
        checkpoint: The model with its preprocessing, classes and inference settings.
        criterion: Has `counts(batch)`, and is called with the model's output, the batch and the summed counts.
        settings: The run's checked settings.
        total_steps: Length of the schedule.

    Attributes:
        evaluation: The latest validation, for callbacks to read in `on_validation_end`.
        views: Samples of the scenes that it shows in 3D.
        idle_since: When the last step and its callbacks ended, by `time.perf_counter`.
    """

    def __init__(self, checkpoint: Checkpoint, criterion: nn.Module, settings: Settings, total_steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.checkpoint = checkpoint
        self.model = checkpoint.model
        self.criterion: Any = criterion
        self.settings = settings
        self.schedule = Schedule(settings.schedule, total_steps)
        self.evaluation: Evaluation | None = None
        self.views: list[SceneView] = []
        self.idle_since = 0.0
        self._skips_in_a_row = 0
        self._healthy = True
        self._gradient_norm = math.nan
        self._forward: Callable[[PointBatch], Any] = self.model.__call__
        if settings.run.compile:
            torch._dynamo.config.optimize_ddp = False  # it would cut the graph at DDP's buckets
            # Compiling a function leaves the names of the weights alone, and validation eager.
            self._forward = torch.compile(self.model.forward, dynamic=True)

    def forward(self, batch: PointBatch) -> Any:
        return self._forward(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # A fused optimiser unscales float16 gradients inside its step, too late to check and clip them.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        return build_optimizer(self.model, self.settings.optimizer, fused)

    def training_step(self, batches: list[PointBatch], batch_idx: int) -> dict[str, Any]:
        """Take one step and return its figures, the same on every rank. A skipped step has no loss terms."""
        step = self.global_step
        self._seed(step)
        statistics = [buffer.clone() for buffer in self.model.buffers()]
        shares, broken = self._accumulate_gradients(batches)
        counts = {"broken": broken.sum(), "points": broken.new_tensor(sum(len(batch.xyz) for batch in batches))}
        summed = sum_over_ranks({**shares, **counts})
        figures = dict(zip(summed, torch.stack(list(summed.values())).tolist(), strict=True))
        self._healthy = figures.pop("broken") == 0

        self.schedule.apply(self.trainer.optimizers[0], step)
        optimizer: Any = self.optimizers()
        optimizer.step()  # also when skipping, without gradients: it is what advances `global_step`
        optimizer.zero_grad()

        report = {"points": figures.pop("points"), "lr": self.settings.optimizer.lr * self.schedule.factor(step)}
        if not self._healthy:
            self._undo_step(statistics, batches, broken.tolist())
            return {**report, "skipped": 1.0}
        self._skips_in_a_row = 0
        # Lightning expects a tensor under "loss".
        return {**report, **figures, "loss": summed["loss"], "gradient_norm": self._gradient_norm, "skipped": 0.0}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip or drop the gradients, which by now are unscaled and the same on every rank."""
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        self._gradient_norm = norm.item()
        self._healthy &= math.isfinite(self._gradient_norm)
        limit = self.settings.loop.gradient_clip_val
        if not self._healthy:
            optimizer.zero_grad()
        elif limit is not None and self._gradient_norm > limit:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), limit, norm)

    def on_train_start(self) -> None:
        self.idle_since = time.perf_counter()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.idle_since = time.perf_counter()  # the callbacks have run, so from here on only the loader takes time

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.checkpoint.to_dict())

    def _seed(self, step: int) -> None:
        """Make the random state a function of (seed, step, rank), so that resuming has none to restore."""
        seed = int(np.random.SeedSequence([self.settings.run.seed, step, self.global_rank]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _accumulate_gradients(self, batches: Sequence[PointBatch]) -> tuple[dict[str, Tensor], Tensor]:
        """Return this rank's share of each loss term, and for each batch 1 if it gave a non-finite value, else 0."""
        totals = sum_over_ranks(_add([self.criterion.counts(batch) for batch in batches]))
        shares, broken = [], []
        for batch in batches:
            with self._gradient_exchange(enabled=batch is batches[-1]):
                terms = self.criterion(self(batch), batch, totals)
                with torch.autocast(self.device.type, enabled=False):
                    self.manual_backward(terms["loss"] * self.trainer.world_size)  # DDP averages; shares must add up
            shares.append({name: term.detach().float() for name, term in terms.items()})
            watched = [shares[-1]["loss"], *(b for b in self.model.buffers() if b.is_floating_point())]
            broken.append(~torch.cat([tensor.flatten() for tensor in watched]).isfinite().all())
        return _add(shares), torch.stack(broken).float()

    def _gradient_exchange(self, enabled: bool) -> AbstractContextManager[None]:
        strategy = self.trainer.strategy
        return (
            strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) and not enabled else nullcontext()
        )

    def _undo_step(self, statistics: list[Tensor], batches: Sequence[PointBatch], broken: list[float]) -> None:
        for buffer, before in zip(self.model.buffers(), statistics, strict=True):
            buffer.copy_(before)
        # A rank's first broken batch spoils the statistics for its later ones. A gradient alone points to no batch.
        culprits = gather_lists(list(batches[broken.index(1)].names) if any(broken) else [])
        names = list(dict.fromkeys(culprits or gather_lists([name for batch in batches for name in batch.names])))
        scenes = ", ".join(names[:_MOST_NAMED_SCENES]) + (", ..." if len(names) > _MOST_NAMED_SCENES else "")
        cause = "loss or norm statistics" if culprits else "gradient"
        log.warning("Skipped step %d: non-finite %s on %s.", self.global_step, cause, scenes)
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= min(MOST_SKIPS_IN_A_ROW, max(self.schedule.total_steps, 2)):
            raise InputError(
                f"Stopped: the last {self._skips_in_a_row} steps were all non-finite, most recently on {scenes}. "
                "Lower optimizer.lr, try trainer.precision=32-true, or look for extreme values in the features."
            )


def _add(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}
