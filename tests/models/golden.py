"""The golden cases: outputs of the original model code on small random weights."""

import json
from dataclasses import dataclass

import numpy as np
import torch

from stratformer import PointBatch
from stratformer.models import from_original_weights

CASES = ("s3dis", "scannet", "swin")
SETTINGS = ("voxel_size", "window_voxels", "position_step", "sparse_key_scale")


@dataclass
class Golden:
    settings: dict
    weights: dict
    gradients: dict
    arrays: dict

    @classmethod
    def load(cls, shared, case):
        with np.load(shared / "golden" / f"backbone_{case}.npz") as file:
            config = json.loads(str(file["config"]))
            arrays = {name: torch.from_numpy(file[name]) for name in file.files if name != "config"}

        def under(prefix):
            return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}

        return cls({name: config[name] for name in SETTINGS}, under("weights/"), under("grads/"), arrays)

    def model(self):
        return from_original_weights(self.weights, **self.settings)

    def batch(self):
        xyz = self.arrays["xyz"]
        return PointBatch(xyz, torch.cat([self.arrays["rgb"], xyz], dim=1), torch.tensor([0, len(xyz)]))
