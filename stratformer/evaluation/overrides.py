"""The settings of one evaluation, and what they change of those that a checkpoint stores."""

from collections.abc import Mapping
from dataclasses import asdict, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings, InstanceSettings
from stratformer.data.classes import ClassMap
from stratformer.evaluation.coarser import class_targets
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.settings import Count, Whole, require, settings
from stratformer.slots import require_consent


@settings("data")
class DataSettings:
    root: Path | None = None
    dataset: dict[str, Any] = field(default_factory=dict)
    label_field: str | None = None
    instance_field: str | Literal[False] | None = None
    up_axis: Any = None
    unit: Any = None
    scale: Any = None
    classes: Any = None
    ignore: Any = None
    recode: Any = None


@settings("trainer")
class Processes:
    accelerator: str = "auto"
    devices: Count = 1


@settings("loader")
class Loader:
    workers: Whole | None = None


def _group(declared: type) -> BeforeValidator:
    return BeforeValidator(lambda given: declared(**given) if isinstance(given, Mapping) else given)


@settings()
class Settings:
    """As in configs/evaluate.yaml, which explains them."""

    split: Annotated[str, BeforeValidator(str)] | None = None
    run_dir: Path | None = None
    overwrite: bool = False
    pool: bool = False
    submission: bool = False
    allow_import: bool = False
    trained_scans: Literal["refuse", "skip", "score"] = "refuse"
    checked: bool = False
    data: Annotated[DataSettings, _group(DataSettings)] = field(default_factory=DataSettings)
    evaluation: dict[str, Any] = field(default_factory=dict)
    tiling: dict[str, Any] = field(default_factory=dict)
    instances: dict[str, Any] = field(default_factory=dict)
    num_queries: Count | None = None
    trainer: Annotated[Processes, _group(Processes)] = field(default_factory=Processes)
    loader: Annotated[Loader, _group(Loader)] = field(default_factory=Loader)


def load_changed(path: str, changes: Settings) -> tuple[Checkpoint, ClassMap]:
    """The checkpoint with the changes applied, and the classes to score it on."""
    checkpoint, data = Checkpoint.load(path, changes.allow_import), changes.data
    reading = _given({key: getattr(data, key) for key in ("label_field", "instance_field", "up_axis", "unit", "scale")})
    if data.instance_field is False:
        reading["instance_field"] = None
    if data.up_axis is not None:  # It is not to be doubted.
        checkpoint.statistics = None
    same_kind = data.dataset.get("kind", checkpoint.dataset.get("kind")) == checkpoint.dataset.get("kind")
    require(
        checkpoint.is_panoptic or (changes.num_queries is None and not changes.instances and not data.instance_field),
        f"num_queries, instances and data.instance_field apply to panoptic models, but that of {path} is semantic.",
    )
    if changes.num_queries is not None and isinstance(checkpoint.model, PanopticSegmenter):
        checkpoint.model.num_queries = changes.num_queries

    stored, given = checkpoint.evaluation.get("metrics", {}), changes.evaluation.get("metrics") or {}
    require_consent({key: metric for key, metric in stored.items() if key not in given}, changes.allow_import)
    evaluation = {**checkpoint.evaluation, **_given(changes.evaluation), "metrics": _given({**stored, **given})}
    changed = replace(
        checkpoint,
        dataset={**(checkpoint.dataset if same_kind else {}), **data.dataset},
        preprocessing=replace(checkpoint.preprocessing, **reading),
        tiling=replace(checkpoint.tiling, **_given(changes.tiling)),
        instances=asdict(InstanceSettings(**{**checkpoint.instances, **changes.instances})),
        evaluation=asdict(EvaluationSettings(**evaluation)),
    )
    return changed, _scored_classes(checkpoint.classes, data)


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _scored_classes(own: ClassMap, data: DataSettings) -> ClassMap:
    # What is stored about the model's classes does not describe a list that replaces them.
    stored = own.to_dict() if data.classes is None else {"ignore": own.ignore}
    scored = ClassMap.from_dict(
        stored | _given({"classes": data.classes, "ignore": data.ignore, "recode": data.recode})
    )
    targets = class_targets(own, scored)
    return replace(scored, things=tuple(sorted({int(targets[thing]) for thing in own.things} - {-1})))
