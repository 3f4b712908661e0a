"""The LightningModule: one optimiser step over all of a step's batches on all ranks, and whole-scene validation."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from stratformer.checkpoint.format import Checkpoint
from stratformer.data.sources.scenes import Scene
from stratformer.errors import some_of
from stratformer.evaluation.scenes import add_scenes, new_evaluation
from stratformer.ranks import gather_lists, sum_over_ranks
from stratformer.settings import require
from stratformer.structures.batch import PointBatch
from stratformer.training.optimisation import build_optimisation
from stratformer.training.settings import Settings

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20  # float16 training overflows up to 16 times while its loss scale settles


@dataclass
class _Attempt:
    """What judging a step and undoing it takes. `broken` is 1 for each of this rank's batches that was not finite."""

    scene_names: list[tuple[str, ...]]
    buffers_before: list[Tensor]
    broken: Tensor
    sums: dict[str, Tensor]


class SegmentationModule(LightningModule):
    """Trains a semantic or panoptic model.

    A step takes a list of batches. Each loss term is divided by its count over all of them and over all ranks, so the
    gradient is that of the joined batch however unequal its parts are. A step whose loss, gradient or norm statistics
    are not finite changes nothing.

    Args:
        checkpoint: The model with its preprocessing, classes and inference settings.
        criterion: Has `counts(batch)`, and is called with the model's output, the batch and the summed counts.
        total_steps: Length of the schedule.

    Attributes:
        figures: Of the latest step, the same on every rank. A skipped step has no loss terms.
        evaluation: The latest validation; from `on_validation_epoch_end` on, that of all ranks.
        on_scene: If set, it is given each validated scene's name, points and result.
    """

    def __init__(self, checkpoint: Checkpoint, criterion: nn.Module, settings: Settings, total_steps: int) -> None:
        super().__init__()
        self.checkpoint, self.settings, self.total_steps = checkpoint, settings, total_steps
        self.model = checkpoint.model
        self.criterion: Any = criterion
        self.figures: dict[str, float] = {}
        self.evaluation = new_evaluation(checkpoint)
        self.on_scene: Callable[..., object] | None = None
        self._skips_in_a_row = 0
        self._watch_queries = checkpoint.is_panoptic
        self._forward: Callable[[PointBatch], Any] = self.model.__call__
        if settings.run.compile:
            torch._dynamo.config.optimize_ddp = False  # it would cut the graph at DDP's buckets
            # Compiling a function leaves the names of the weights alone, and validation eager.
            self._forward = torch.compile(self.model.forward, dynamic=True)

    def forward(self, batch: PointBatch) -> Any:
        return self._forward(batch)

    def configure_optimizers(self) -> Any:
        # A fused optimiser unscales float16 gradients inside its step, too late to check and clip them.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimizer, schedule = build_optimisation(self.model, self, self.settings, self.total_steps, fused)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batches: list[PointBatch], batch_idx: int) -> Tensor:
        """Return the step's loss. Its gradient is that of the last batch, as the others' have been accumulated."""
        self._seed()
        self.zero_grad()
        before = [buffer.clone() for buffer in self.buffers()]
        totals = sum_over_ranks(_add([self.criterion.counts(batch) for batch in batches]))
        shares, broken = [], []
        for batch in batches:
            terms = self.criterion(self(batch), batch, totals)
            loss = terms["loss"] * self.trainer.world_size  # DDP averages, while shares must add up
            shares.append({name: term.detach().float() for name, term in terms.items()})
            watched = [shares[-1]["loss"], *(buffer for buffer in self.buffers() if buffer.is_floating_point())]
            broken.append(~torch.cat([tensor.flatten() for tensor in watched]).isfinite().all())
            if batch is not batches[-1]:  # DDP exchanges gradients only in the backward pass after this method
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(loss, None)
        flags = torch.stack(broken).float()
        points = flags.new_full((), sum(len(batch.xyz) for batch in batches))
        sums = sum_over_ranks({**_add(shares), "broken": flags.sum(), "points": points})
        self._attempt = _Attempt([batch.names for batch in batches], before, flags, sums)
        return loss - loss.detach() + sums["loss"]

    def optimizer_zero_grad(self, *arguments: Any) -> None:
        """Lightning calls this after `training_step`, where it would drop what that has accumulated."""

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip or drop the gradients, which by now are unscaled and the same on every rank."""
        norm = nn.utils.get_total_norm([weight.grad for weight in self.parameters() if weight.grad is not None])
        sums = {**self._attempt.sums, "gradient_norm": norm}
        figures = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))  # the one wait for a GPU
        healthy = figures.pop("broken") == 0 and math.isfinite(figures["gradient_norm"])
        always = {"points": figures["points"], "lr": optimizer.param_groups[0]["lr"], "skipped": float(not healthy)}
        self.figures = figures | always if healthy else always
        self._skips_in_a_row = 0 if healthy else self._skips_in_a_row + 1
        if not healthy:
            self._undo_step()
        elif figures["gradient_norm"] > (limit := self.settings.loop.gradient_clip_val or math.inf):
            nn.utils.clip_grads_with_norm_(self.parameters(), limit, norm)

    def on_before_batch_transfer(self, batch: list[Any], dataloader_idx: int) -> list[Any]:
        for part in batch if self._watch_queries and self.trainer.training else ():
            self._compare_objects_with_queries(part)
        return batch

    def on_validation_model_eval(self) -> None:
        super().on_validation_model_eval()
        self.evaluation = new_evaluation(self.checkpoint)

    def validation_step(self, scenes: list[Scene], batch_idx: int) -> None:
        """Label every point of the scenes as `stratformer evaluate` does, in float32, and count them."""
        with torch.autocast(self.device.type, enabled=False):
            add_scenes(self.evaluation, self.checkpoint, scenes, on_scene=self.on_scene)

    def log(self, *arguments: Any, **options: Any) -> None:
        """Steps and scenes weigh the same in an epoch's mean. Lightning could find no size in either."""
        options["batch_size"] = options.get("batch_size") or 1
        super().log(*arguments, **options)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.checkpoint.to_dict())
        state = checkpoint["state_dict"].items()  # into which a callback may have put averaged or pruned weights
        weights = {name.removeprefix("model."): tensor for name, tensor in state if name.startswith("model.")}
        checkpoint["stratformer"]["weights"] = weights

    def _seed(self) -> None:
        """Make the random state a function of (seed, step, rank), so that resuming has none to restore."""
        entropy = [self.settings.run.seed, self.global_step, self.global_rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _undo_step(self) -> None:
        self.zero_grad()  # the optimiser passes over parameters without a gradient
        attempt, broken = self._attempt, self._attempt.broken.tolist()
        for buffer, before in zip(self.buffers(), attempt.buffers_before, strict=True):
            buffer.copy_(before)
        # A rank's first broken batch spoils the statistics for its later ones. A gradient alone points to no batch.
        culprits = gather_lists(list(attempt.scene_names[broken.index(1)]) if any(broken) else [])
        names = list(dict.fromkeys(culprits or gather_lists([name for part in attempt.scene_names for name in part])))
        scenes = some_of(names, 8)
        cause = "loss or norm statistics" if culprits else "gradient"
        log.warning("Skipped step %d: non-finite %s on %s.", self.global_step + 1, cause, scenes)
        require(
            self._skips_in_a_row < min(MOST_SKIPS_IN_A_ROW, max(self.total_steps, 2)),
            f"Stopped: the last {self._skips_in_a_row} steps were all non-finite, most recently on {scenes}. "
            "Lower optimizer.lr, try trainer.precision=32-true, or look for extreme values in the features.",
        )

    def _compare_objects_with_queries(self, batch: PointBatch) -> None:
        assert batch.instances is not None
        queries = self.model.num_queries
        for name, ids in zip(batch.names, batch.instances.split(batch.offsets.diff().tolist()), strict=True):
            if self._watch_queries and (objects := int((ids + 1).bincount()[1:].count_nonzero())) > queries:  # type: ignore[operator]
                self._watch_queries = False
                log.warning(
                    f"A crop of {name} holds {objects} objects, but the model has {queries} queries, so it cannot "
                    "learn them all. Raise model.decoder.num_queries or lower data.crop_points."
                )


def _add(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}
