"""format1/ holds two runs' best.ckpt from the first release, and the labels that it gave with them."""

import numpy as np
import pytest
import torch

from stratformer import PointCloud, Predictor
from stratformer.checkpoint.format import Checkpoint
from tests.checkpoint.scans import FORMAT1, PANOPTIC, SIZES, train, write_scans

kinds = pytest.mark.parametrize("kind", ["semantic", "panoptic"])


@kinds
def test_the_labels_are_those_of_the_first_release(kind):
    expected = np.load(FORMAT1 / "expected.npz")
    result = Predictor(FORMAT1 / f"{kind}.ckpt").predict(PointCloud(expected["xyz"], {}))
    np.testing.assert_array_equal(result.label, expected[kind])
    if kind == "panoptic":
        np.testing.assert_array_equal(result.instance, expected["instance"])


@kinds
def test_it_serves_as_init_from(kind, tmp_path):
    path, options = FORMAT1 / f"{kind}.ckpt", PANOPTIC if kind == "panoptic" else ()
    root = write_scans(tmp_path / "scans", first_seed=10)
    assert train(root, tmp_path / "run", *SIZES, *options, f"init_from={path}", "optimizer.lr=1e-9") == 0
    before, after = (Checkpoint.load(file) for file in (path, tmp_path / "run/checkpoints/last.ckpt"))
    torch.testing.assert_close(dict(after.model.named_parameters()), dict(before.model.named_parameters()))
