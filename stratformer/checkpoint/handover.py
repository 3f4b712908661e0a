"""Handing a model over: what it needs and how it was made, and a copy with nothing else."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from stratformer._files import check_output
from stratformer.checkpoint.format import Checkpoint, checkpoint_hash, naming, read_checkpoint_file
from stratformer.checkpoint.settings import InstanceSettings
from stratformer.checkpoint.shipped import locate_checkpoint
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.settings import require
from stratformer.slots import KIND, TARGET, own_classes

_PRIVATE_FACTS = ("wandb", "imported_from", "recipe")  # Format 1 held the names of accounts, folders and files there.


def describe(path: str | Path, allow_import: bool = False) -> dict[str, Any]:
    """Plain facts about a checkpoint. `fields` is None if only a class that may not be imported could tell."""
    content = read_checkpoint_file(path)["stratformer"]
    with naming(path):
        data, run, arguments = content["preprocessing"], content["run"], content["model"]["arguments"]
        classes, backbone = ClassMap.from_dict(content["classes"]), arguments["backbone"]
        may_build = allow_import or not own_classes(data)
        return {
            "model": "encoder" if run.get("encoder_only") else content["model"]["kind"],
            "backbone": backbone.get(TARGET) or backbone[KIND],
            "classes": list(classes.names),
            "codes": list(classes.output_codes),
            "things": [classes.names[index] for index in classes.things],
            "fields": Preprocessing.from_dict(data).required_fields if may_build else None,
            "features": data["features"],
            "unit": data.get("unit"),
            "up_axis": data["up_axis"],
            "voxel_size": data["voxel_size"],
            "instances": content["instances"],
            "scores": content["scores"],
            "training_scans": len(content["trained_on"]) or None,
            "training_seconds": run.get("training_seconds"),
            "version": run.get("versions", {}).get("stratformer"),
            "licence": run.get("licence"),
            "own_classes": sorted(set(own_classes(content))),
            "sha256": checkpoint_hash(path),
            "exported_from": run.get("exported_from"),
            "lineage": content["lineage"],
        }


def export(
    path: str | Path, output: str | Path, overwrite: bool = False, allow_import: bool = False, **instances: Any
) -> Checkpoint:
    """Write a copy without the training state, in which `instances` replace those of the `InstanceSettings`."""
    source, output = locate_checkpoint(path), Path(output)
    is_input = source.exists() and output.exists() and output.samefile(source)
    require(not is_input, f"{output} is the checkpoint itself, whose training state would be lost. Name a new file.")
    check_output(output, overwrite)
    checkpoint = Checkpoint.load(path, allow_import)
    if instances:
        require(checkpoint.is_panoptic, f"{', '.join(instances)} cannot apply to {path}, which finds no objects.")
        changed = asdict(InstanceSettings(**checkpoint.instances | instances))
        if changed != checkpoint.instances:
            checkpoint.instances, checkpoint.scores = changed, {}  # They were measured with the old settings.
    facts = {name: value for name, value in checkpoint.run.items() if name not in _PRIVATE_FACTS}
    checkpoint.run = facts | {"exported_from": checkpoint_hash(path)}
    checkpoint.save(output)
    return checkpoint
