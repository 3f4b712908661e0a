"""Which scenes each checkpoint is scored on, and whether those scores may stand side by side."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stratformer.checkpoint.format import Checkpoint
from stratformer.data.sources import open_dataset
from stratformer.data.sources.folder import FolderDataset
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.errors import InputError, some_of
from stratformer.evaluation.overrides import Settings
from stratformer.evaluation.scores import Evaluation
from stratformer.io import READABLE_SUFFIXES
from stratformer.settings import require

_ALL = "all"


@dataclass(frozen=True)
class Selection:
    """The scenes for the checkpoint at `path`.

    Attributes:
        trained_on: the names of those that it or an ancestor was trained on.
        standard: by the setting that changes it, all else that decides what a score means.
    """

    path: str
    split: str
    scenes: list[Scene]
    trained_on: list[str]
    standard: dict[str, Any]
    notes: list[str]


def select(path: str, checkpoint: Checkpoint, evaluation: Evaluation, settings: Settings) -> Selection:
    dataset = open_dataset(checkpoint.dataset, settings.data.root)
    hashes, files, notes = set(checkpoint.trained_on), set(), []
    if not hashes:  # An older checkpoint knows its scans only as the train split of its own folder.
        with suppress(InputError):
            files = {scene.sources for scene in dataset.scenes("train") if scene.sources}
        if not files and settings.data.root:
            notes.append("The checkpoint does not record its training scans, so these may be among them.")

    def is_trained_on(scene: Scene) -> bool:
        return scene.sources in files or scene.content_hash in hashes

    split, scenes = _find(dataset, checkpoint, settings, is_trained_on)
    classes = evaluation.classes
    standard: dict[str, Any] = {
        "data.classes": {name: set(codes) for name, codes in zip(classes.names, classes.codes, strict=True)},
        "data.recode": classes.recode,
        "data.label_field": checkpoint.preprocessing.label_field,
    }
    if evaluation.with_instances:
        standard["`thing` classes"] = {classes.names[index] for index in classes.things}
        standard["data.instance_field"] = checkpoint.preprocessing.instance_field
        standard["evaluation.min_instance_points"] = evaluation.min_instance_points
    return Selection(path, split, scenes, [scene.name for scene in scenes if is_trained_on(scene)], standard, notes)


def reconcile(selections: Sequence[Selection], settings: Settings) -> list[Selection]:
    """Refuse scores that would mislead, alone or side by side, or leave out the scenes that make them so."""
    first = selections[0]
    for other in selections[1:]:
        for setting in first.standard.keys() & other.standard.keys():
            require(
                first.standard[setting] == other.standard[setting],
                f"{first.path} and {other.path} differ in {setting}, so their scores would not compare. "
                "Set it for both, or evaluate each by itself.",
            )
        differing = sorted({name for name, _ in _contents(first) ^ _contents(other)})
        require(
            settings.pool or not differing,
            f"{first.path} and {other.path} would be scored on different scenes ({some_of(differing)}), so their "
            "scores would not compare. Give data.root a folder of scans that neither was trained on, "
            "or add pool=true if they are folds.",
        )
    if settings.pool:
        names: dict[str, str] = {}
        for own in selections:
            for name, content in _contents(own):
                require(
                    content not in names,
                    f"The scene '{name}' of {own.path} would be counted twice: it is in another fold too, "
                    f"as '{names.get(content)}'. To compare checkpoints on the same scenes, leave out pool=true.",
                )
            names |= {content: name for name, content in _contents(own)}
    return [_held_out(own, [own] if settings.pool else selections, settings) for own in selections]


def _find(
    dataset: SceneDataset, checkpoint: Checkpoint, settings: Settings, is_trained_on: Callable[[Scene], bool]
) -> tuple[str, list[Scene]]:
    """The split that was asked for. By default that is val, or all of a folder of new scans without splits."""
    root, split = settings.data.root, settings.split or "val"
    if root is None or not root.is_dir() or (root / split).is_dir() or settings.split not in (None, _ALL):
        return split, dataset.scenes(split)
    everything = FolderDataset(root, {_ALL: (".",)}, checkpoint.dataset.get("columns"))
    if split == _ALL:
        return _ALL, everything.scenes(_ALL)
    has_lists = bool(checkpoint.dataset.get("splits"))
    try:
        scenes = dataset.scenes(split)
    except InputError:
        is_flat = any(path.suffix.lower() in READABLE_SUFFIXES for path in root.iterdir())
        if not is_flat or (root / "train").is_dir():
            raise
        return _ALL, everything.scenes(_ALL)
    # New scans may happen to have the names of the val scans.
    if has_lists and checkpoint.trained_on and not any(map(is_trained_on, new := everything.scenes(_ALL))):
        return _ALL, new
    return split, scenes


def _contents(selection: Selection) -> set[tuple[str, str]]:
    return {(scene.name, scene.content_hash) for scene in selection.scenes}


def _held_out(own: Selection, compared: Sequence[Selection], settings: Settings) -> Selection:
    if settings.trained_scans != "skip":
        require(
            not own.trained_on or settings.trained_scans == "score" or own.split == "train",
            f"{own.path} or an ancestor was trained on {len(own.trained_on):,} of the {len(own.scenes):,} scenes "
            f"({some_of(own.trained_on)}), so the score would not be a held-out one. "
            "Add trained_scans=skip to leave them out, or trained_scans=score to score them all the same.",
        )
        return own
    skipped = sorted({name for selection in compared for name in selection.trained_on})
    scenes = [scene for scene in own.scenes if scene.name not in skipped]
    require(scenes, f"All {len(own.scenes):,} scenes were trained on. Give data.root a folder of other scans.")
    notes = [f"Left out, because they were trained on: {some_of(skipped)}."] if skipped else []
    return replace(own, scenes=scenes, trained_on=[], notes=[*own.notes, *notes])
