"""Calls a checkpoint's model on its device, and can remember what it answered."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stratformer._files import atomic_path
from stratformer.checkpoint.format import Checkpoint
from stratformer.data.samples import Sample, collate
from stratformer.errors import InputError
from stratformer.launch import launched
from stratformer.models.heads.decoder.output import PanopticOutput, QueryPrediction
from stratformer.structures.batch import PointBatch


def choose_device(name: str | torch.device) -> torch.device:
    """The named device, checked. "cuda" is this rank's GPU; so is "auto" if there is one, otherwise the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus and str(name) in ("auto", "cuda", "gpu"):
        return torch.device("cuda", launched().gpu(gpus))
    if name == "auto":
        return torch.device("cpu")
    try:
        device = torch.device("cuda" if name == "gpu" else name)
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"The device '{name}' is not available; torch sees {gpus} GPUs. Use auto or cpu.") from error
    return device


class Network:
    """The model in evaluation mode, whatever mode a training run has it in. `outputs` is as in `Engine`."""

    def __init__(self, checkpoint: Checkpoint, outputs: Path | None = None) -> None:
        self._checkpoint, self._outputs = checkpoint, outputs
        self.device = next(checkpoint.model.parameters()).device

    def batch(self, samples: Sequence[Sample]) -> PointBatch:
        """Any thread may call this."""
        batch = collate(samples, self._checkpoint.model.geometry_builder)
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def __call__(self, batch: PointBatch, with_features: bool = False) -> tuple[Any, Any]:
        """The model's output and, on request, its features [N, C]."""
        if self._outputs is None or with_features:
            return self._run(batch, with_features)
        if not (path := self._outputs / self._key(batch)).exists():
            with atomic_path(path) as partial, partial.open("wb") as file:
                torch.save(self._run(batch, False)[0], file)
        with torch.serialization.safe_globals([PanopticOutput, QueryPrediction]):
            return torch.load(path, map_location="cpu", weights_only=True), None

    def _run(self, batch: PointBatch, with_features: bool) -> tuple[Any, Any]:
        model = self._checkpoint.model
        with self._inference():
            batch = batch if self.device.type == "cpu" else batch.to(self.device, non_blocking=True)
            return model.with_features(batch) if with_features else (model(batch), None)

    def _key(self, batch: PointBatch) -> str:
        digest = hashlib.sha256(str(getattr(self._checkpoint.model, "num_queries", "")).encode())
        for tensor in (batch.offsets, batch.xyz, batch.features, batch.superpoints):
            digest.update(b"" if tensor is None else tensor.numpy().tobytes())
        return digest.hexdigest()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        model = self._checkpoint.model
        training = [module for module in model.modules() if module.training] if model.training else []
        if training:
            model.eval()
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"Out of memory with tiles of {self._checkpoint.tiling.max_points} voxels. "
                "Lower tiling.max_points (for predict: --tile-points)."
            ) from error
        finally:
            for module in training:
                module.training = True
