"""Where scenes come from: a folder of files, a public benchmark as it is downloaded, or a user's own class."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stratformer.data.sources.hidden_names import hidden_splits
from stratformer.data.sources.scenes import SceneDataset
from stratformer.settings import require
from stratformer.slots import TARGET, Slot

SOURCES = Slot(
    "data.dataset",
    {
        "folder": "stratformer.data.sources.folder:FolderDataset",
        "demo": "stratformer.data.demo:DemoDataset",
        "s3dis": "stratformer.data.sources.s3dis:S3DISDataset",
        "scannet": "stratformer.data.sources.scannet:ScanNetDataset",
        "scannetpp": "stratformer.data.sources.scannetpp:ScanNetPPDataset",
        "semantickitti": "stratformer.data.sources.semantickitti:SemanticKITTIDataset",
        "nuscenes": "stratformer.data.sources.nuscenes:NuScenesDataset",
        "pointcept": "stratformer.data.sources.pointcept:PointceptDataset",
    },
    default="folder",
)


def open_dataset(description: Mapping[str, Any], root: str | Path | None) -> SceneDataset:
    """Builds the source that `data.dataset` describes at `root`, without touching the disk."""
    known = inspect.signature(SOURCES.locate(description)).parameters
    # A config that extends another kind's inherits that kind's unset settings.
    dataset = SOURCES.build(
        {key: value for key, value in description.items() if key in known or value is not None}, root
    )
    require(isinstance(dataset, SceneDataset), "data.dataset must be a subclass of stratformer.data.SceneDataset.")
    return dataset


def stored_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """The same description with hashes for the names of files and folders, from which the source finds them again."""
    if description.get(TARGET) is not None or not description.get("splits"):
        return dict(description)
    return {**description, "splits": hidden_splits(description["splits"])}
