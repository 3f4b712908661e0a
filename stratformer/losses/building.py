"""From a config's `loss` and `instance_loss` sections to the criterion of a run.

A loss is an `nn.Module` called as `loss(output, batch)`, which returns a scalar, or named scalars with the one to
minimise under "loss". One that knows its own denominators also has `counts(batch)`, and gets their sums over all
batches of a step as a third argument.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from stratformer.losses.panoptic import PanopticLoss
from stratformer.losses.semantic import SemanticLoss
from stratformer.settings import reject_unknown, require
from stratformer.slots import Slot
from stratformer.structures.batch import PointBatch


def _slot(section: str, kind: str, built_in: type) -> Slot:
    """A config lays a user's loss over the built-in one's settings."""
    defaults = {name: each.default for name, each in inspect.signature(built_in).parameters.items()}
    defaults.pop("semantic", None)
    return Slot(section, {kind: f"{built_in.__module__}:{built_in.__name__}"}, kind, defaults)


_LOSSES, _INSTANCE_LOSSES = _slot("loss", "semantic", SemanticLoss), _slot("instance_loss", "panoptic", PanopticLoss)


def build_loss(
    section: Mapping[str, Any], instance_section: Mapping[str, Any] | None, class_names: Sequence[str]
) -> nn.Module:
    """The semantic loss, inside the instance loss if there is one. The result always has `counts`."""
    settings = dict(section)
    if settings.get("class_weights") is not None:
        settings["class_weights"] = _class_weights(settings["class_weights"], class_names)
    loss = _with_counts(_LOSSES.build(settings))
    return loss if instance_section is None else _with_counts(_INSTANCE_LOSSES.build(instance_section, semantic=loss))


class _MeanOverPoints(nn.Module):
    """Weighs a plain loss by its batch's share of the step's labelled points."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def counts(self, batch: PointBatch) -> dict[str, Tensor]:
        assert batch.labels is not None
        return {"labelled_points": (batch.labels >= 0).sum().float()}

    def forward(self, output: Any, batch: PointBatch, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        terms = self.loss(output, batch)
        share = self.counts(batch)["labelled_points"] / totals["labelled_points"].clamp_min(1)
        return {name: share * term.where(share > 0, 0) for name, term in terms.items()}  # a mean of nothing is NaN


def _with_counts(loss: nn.Module) -> nn.Module:
    require(isinstance(loss, nn.Module), f"The loss {type(loss).__name__} must be a torch.nn.Module.")
    loss.register_forward_hook(_named_terms)
    return loss if hasattr(loss, "counts") else _MeanOverPoints(loss)


def _named_terms(loss: nn.Module, _arguments: Any, result: Any) -> dict[str, Tensor]:
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    require(
        "loss" in terms and all(isinstance(term, Tensor) and term.ndim == 0 for term in terms.values()),
        f'The loss {type(loss).__name__} must return a scalar tensor, or a dict of them with a "loss".',
    )
    return terms


def _class_weights(weights: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        reject_unknown(by_name, names, "loss.class_weights")
        return [by_name.get(name, 1.0) for name in names]
    require(
        isinstance(weights, list) and len(weights) == len(names),
        f"loss.class_weights must be one number for each of {', '.join(names)}, not {weights!r}.",
    )
    return list(weights)
