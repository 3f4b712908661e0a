"""What is wrong with a data set as a whole, judged from one pass over each scene."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from stratformer.data.content import SAME_SCAN, shared_points
from stratformer.data.frames import Side
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources.scenes import Scene
from stratformer.data.store.prepared import PreparedScene
from stratformer.data.store.statistics import Survey
from stratformer.errors import InputError

log = logging.getLogger(__name__)

Surveys = Mapping[Scene, Survey]
_SHOULD_VARY = ("colour", "intensity", "field:")
_FEWEST_VOXELS = 50
_MAX_SPACING_VOXELS = 5


def common_unit(units: Mapping[str, float | None]) -> float | None:
    """Metres per unit of the training data, given each file's: metres if any has them, otherwise the commonest."""
    counts = Counter(filter(None, units.values()))
    if not counts or 1.0 in counts:
        return 1.0 if counts else None
    unit = counts.most_common(1)[0][0]
    if unknown := [name for name in units if units[name] is None]:
        raise InputError(
            f"{next(name for name in units if units[name] == unit)} has a unit of {unit:.6g} m, but "
            f"{unknown[0]} has no CRS. Give its unit, and that of all lengths: data.unit=m, ft or us-ft."
        )
    return unit


def review_split(split: str, surveys: Surveys, label_field: str) -> None:
    """Raises if the split is of no use, and warns about scenes that look wrong."""
    if split != "test" and not any(any(survey.label_counts) for survey in surveys.values()):
        raise InputError(
            f"The {split} split has no labelled point: its files, such as {next(iter(surveys)).location}, are empty or "
            "hold only ignored codes. Check data.label_field, data.classes and data.ignore."
        )
    findings: dict[str, list[str]] = {}
    for scene, survey in surveys.items():
        constant = (name for name, low in survey.low.items() if low == survey.high[name])
        problems = {f"the same {name} at every point" for name in constant if name.startswith(_SHOULD_VARY)}
        if not survey.points:
            problems.add("no usable points")
        elif not survey.label_counts:
            problems.add(f"no field '{label_field}' to score against")
        for problem in problems:
            findings.setdefault(problem, []).append(scene.location)
    for problem, locations in sorted(findings.items()):
        log.warning("%d %s scene(s) have %s, such as %s.", len(locations), split, problem, locations[0])
    if left_out := sum(survey.rows - survey.points for survey in surveys.values()):
        log.info("%d non-finite, withheld or noise point(s) of the %s split are left out.", left_out, split)


def require_apart(splits: Mapping[str, Surveys]) -> None:
    """Refuses a scan that is in two splits, whole or as a part, under whatever name and in whatever format."""
    for (first, ours), (second, theirs) in combinations(splits.items(), 2):
        sketches = (
            {scene: np.array(each.sketch, np.uint64) for scene, each in split.items()} for split in (ours, theirs)
        )
        for one, other, count, share in shared_points(*sketches):
            if ours[one].content == theirs[other].content or (share >= SAME_SCAN and count >= 8):
                raise InputError(
                    f"{one.location} in the {first} split and {other.location} in the {second} split hold the same "
                    "points, so the scores would mean nothing. Keep each scan in one split."
                )


def require_upright(splits: Mapping[str, Surveys], preprocessing: Preprocessing) -> None:
    train = [survey for survey in splits["train"].values() if survey.points]
    mostly = 2 * sum(survey.side is not None for survey in train) > len(train)
    usual_extent = np.median([survey.extent for survey in train], axis=0).tolist()
    for scene, survey in (pair for surveys in splits.values() for pair in surveys.items()):
        if survey.side and (mostly or Side(*survey.side).is_plain(usual_extent)):
            raise Side(*survey.side).refusal(scene.location, preprocessing.rotation)


def require_fitting_voxels(scenes: Sequence[PreparedScene], voxel_size: float) -> None:
    """With data in another unit than the experiment's, a run would end normally and learn little."""
    spacing, voxels, points = np.median(
        [(scene.spacing, scene.voxels, scene.survey.points) for scene in scenes], axis=0
    )
    width = max(scene.survey.extent.max() for scene in scenes)
    facts = (
        f"data.voxel_size={voxel_size:g} does not suit scans that are up to {width:.3g} wide, with points "
        f"{spacing:.3g} apart: it leaves {voxels:,.0f} voxels of a typical scene's {points:,.0f} points. "
        "Are they in another unit? `stratformer inspect DIR` fits all lengths to the data."
    )
    if voxels < min(_FEWEST_VOXELS, points / 5):
        raise InputError(facts)
    if spacing > _MAX_SPACING_VOXELS * voxel_size:
        log.warning("%s", facts)
