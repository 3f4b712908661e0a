"""Write fixed, cluttered copies of an experiment's val scenes, made by pasting val objects only.

    python scripts/clutter_val.py OUT experiment=tabletop data.root=DIR
    stratformer evaluate checkpoint=FILE data.root=OUT split=val

Use it to choose settings where the val scenes are simpler than those that the model will meet. The copies are PLY
files with coordinates, colour, labels and instances.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from stratformer.data.augment.pasting import PasteObjects
from stratformer.data.points import Points
from stratformer.data.setup import DataSetup
from stratformer.io import write_cloud
from stratformer.structures.cloud import PointCloud
from stratformer.training.config.command import compose


def as_cloud(points: Points, data: DataSetup) -> PointCloud:
    """The labelled points, in the frame and with the codes of the data set's files."""
    preprocessing = data.preprocessing
    assert points.labels is not None and points.instances is not None and preprocessing.instance_field
    codes = np.array([codes[0] for codes in data.classes.codes], dtype=np.int32)
    fields = {
        preprocessing.label_field: codes[points.labels],
        preprocessing.instance_field: points.instances.astype(np.int32),
    }
    if "colour" in points.attributes:
        channels = np.rint(255 * points.attributes["colour"]).astype(np.uint8).T
        fields |= dict(zip(("red", "green", "blue"), channels, strict=True))
    xyz = points.xyz if preprocessing.rotation is None else points.xyz @ preprocessing.rotation
    labelled = points.labels >= 0
    return PointCloud(xyz[labelled], {name: values[labelled] for name, values in fields.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="as for stratformer train")
    parser.add_argument("--copies", type=int, default=4, help="of each scene")
    parser.add_argument("--count", type=int, nargs=2, default=(4, 14), help="the least and most objects to paste")
    arguments = parser.parse_intermixed_args()

    config = compose("train", arguments.overrides)["data"]
    data = DataSetup(config)
    if not data.preprocessing.instance_field:
        parser.error("this experiment has no objects to paste: choose one with data.instance_field")
    # Objects keep their colours: the copies should look like scans, not like augmented crops.
    paste = replace(PasteObjects(**config["augment"].get("paste") or {}), count=arguments.count, recolour=0.0)
    scenes = {s.name: data.preprocessing.select(s.load(), s.name, data.classes) for s in data.dataset.scenes("val")}
    donors, rng = list(scenes.values()), np.random.default_rng(0)
    for name, points in scenes.items():
        for copy in range(arguments.copies):
            cluttered = paste(points, rng, lambda rng: donors[rng.integers(len(donors))])
            path = arguments.output / "val" / f"{name}_{copy}.ply"
            path.parent.mkdir(parents=True, exist_ok=True)
            write_cloud(path, as_cloud(cluttered, data))
    print(f"Wrote {len(scenes) * arguments.copies} scenes to {arguments.output / 'val'}.")


if __name__ == "__main__":
    main()
