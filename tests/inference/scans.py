"""Small models and generated scans for the inference tests."""

import laspy
import numpy as np
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import Tiling
from stratformer.data.classes import ClassMap
from stratformer.data.demo import DemoDataset
from stratformer.data.preprocessing import Preprocessing
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.models.semantic import SemanticSegmenter
from stratformer.structures.batch import PointBatch

SURVEY_CLASSES = {
    "classes": [
        {"name": "ground", "codes": 2},
        {"name": "vegetation", "codes": [3, 4, 5], "output": 5},
        {"name": "building", "codes": 6},
    ],
    "ignore": [0, 7, 9],
}
ROOMS = {"kind": "demo", "train_rooms": 1, "held_out_rooms": 3, "density": 60}


def backbone(voxel_size):
    return {"voxel_size": voxel_size, "channels": [16, 16], "depths": [1, 1], "heads": [1, 1]}


def survey_checkpoint(seed=0, classes=SURVEY_CLASSES):
    """An untrained semantic model whose labels vary with the input."""
    torch.manual_seed(seed)
    preprocessing = Preprocessing(0.5, ("returns", "height:2"), label_field="classification")
    model = SemanticSegmenter(preprocessing.in_channels, 3, backbone(0.5))
    *_, class_bias = model.eval().parameters()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=0.3)
        batch = PointBatch(torch.rand(300, 3) * torch.tensor([8, 8, 1]), torch.rand(300, 4), torch.tensor([0, 300]))
        class_bias -= model(batch).mean(dim=0)
    return Checkpoint(model, preprocessing, ClassMap.from_dict(classes), Tiling(500), statistics={"spacing": 0.3})


def rooms_checkpoint():
    """An untrained panoptic model for the demo's rooms that accepts any mask as an object."""
    torch.manual_seed(0)
    preprocessing = Preprocessing(0.15, ("colour",), instance_field="instance")
    model = PanopticSegmenter(3, 5, DemoDataset.classes.things, backbone(0.15), {"num_queries": 8})
    return Checkpoint(
        model.eval(),
        preprocessing,
        DemoDataset.classes,
        Tiling(5000),
        ROOMS,
        instances={"min_score": 0.0, "min_object_voxels": 3},
        evaluation={"min_instance_points": 3},
    )


def survey(count=1500, seed=0, origin=(0, 0, 0), point_format=6, side=16):
    """A LAS tile on a centimetre grid, so that many points lie on voxel borders."""
    rng = np.random.default_rng(seed)
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = np.full(3, 0.01), np.array(origin, float)
    las = laspy.LasData(header)
    raised = rng.random(count) < 0.3
    las.X, las.Y = rng.integers(0, 100 * side, (2, count))
    las.Z = np.where(raised, rng.integers(50, 300, count), rng.integers(0, 10, count))
    las.classification = np.where(raised, rng.integers(3, 7, count), 2)
    las.number_of_returns = np.where(raised, 2, 1)
    las.return_number = np.ones(count, np.uint8)
    las.intensity = rng.integers(0, 5000, count)
    return las
