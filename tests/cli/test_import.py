import json
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.cli.main import main
from stratformer.io import read_cloud
from tests.data.benchmarks.miniatures import SCANNET_LAYOUTS
from tests.models.golden import Golden

RECIPES = {"s3dis": ["s3dis"], "scannet": ["scannet"], "swin": ["s3dis_swin", "data.voxel_size=0.03125"]}


def save_as_the_authors(path, weights, stem="stem", **options):
    state = OrderedDict((f"module.{name.replace('stem', stem)}", tensor) for name, tensor in weights.items())
    content = {
        "epoch": 76,
        "state_dict": state,
        "optimizer": {"state": {0: {"step": 9, "exp_avg": torch.ones(3)}}, "param_groups": [{"betas": (0.9, 0.999)}]},
        "scheduler": {"milestones": Counter([60, 80]), "gamma": 0.1},
        "best_iou": np.float64(0.5),
        "is_best": np.True_,
    }
    torch.save(content, path, **options)
    return path


def run_import(file, output, recipe, *overrides):
    return main(["import", str(file), "--recipe", recipe, "-o", str(output), *overrides])


@pytest.mark.parametrize(
    ("case", "layout"),
    [("s3dis", {}), ("scannet", {"stem": "item"}), ("swin", {"_use_new_zipfile_serialization": False})],
)
def test_an_imported_file_gives_the_golden_logits(shared, tmp_path, case, layout):
    golden = Golden.load(shared, case)
    file = save_as_the_authors(tmp_path / "model best,é.pth", golden.weights, **layout)
    assert run_import(file, tmp_path / "new/out.ckpt", *RECIPES[case]) == 0
    checkpoint = Checkpoint.load(tmp_path / "new/out.ckpt")
    with torch.no_grad():
        torch.testing.assert_close(checkpoint.model(golden.batch()), golden.arrays["logits"].float(), atol=1e-4, rtol=0)
    assert checkpoint.preprocessing.features == ("signed_colour" if case == "scannet" else "colour", "xyz")
    assert checkpoint.preprocessing.voxel_size == golden.settings["voxel_size"]


def test_an_existing_output_is_replaced_only_on_request(shared, tmp_path, capsys):
    torch.save(Golden.load(shared, "scannet").weights, tmp_path / "bare.pth")
    output = tmp_path / "best.ckpt"
    output.write_bytes(b"a week of training")
    assert run_import(tmp_path / "bare.pth", output, "scannet") != 0
    assert "--overwrite" in capsys.readouterr().err and output.read_bytes() == b"a week of training"
    assert run_import(tmp_path / "bare.pth", output, "scannet", "--overwrite") == 0
    assert len(Checkpoint.load(output).classes) == 20 and b"bare.pth" not in output.read_bytes()


def test_evaluate_and_predict_take_an_imported_file(shared, tmp_path):
    torch.save(Golden.load(shared, "scannet").weights, tmp_path / "bare.pth")
    root, checkpoint = SCANNET_LAYOUTS["raw"](tmp_path / "data"), tmp_path / "out.ckpt"
    assert run_import(tmp_path / "bare.pth", checkpoint, "scannet") == 0
    (root / "scannetv2_val.txt").write_text("scene0011_00")
    assert main(["evaluate", f"checkpoint={checkpoint}", f"data.root={root}", f"run_dir={tmp_path}"]) == 0
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores["protocol"] == "voting" and list(scores["scenes"]) == ["scene0011_00"]
    mesh = root / "scans_test/scene0707_00/scene0707_00_vh_clean_2.ply"
    assert main(["predict", str(checkpoint), str(mesh), "-o", str(tmp_path / "out.ply")]) == 0
    assert set(read_cloud(tmp_path / "out.ply").fields["pred_label"]) <= {*range(1, 13), 14, 16, 24, 28, 33, 34, 36, 39}


QKV = "layers.1.blocks.0.attn.qkv.weight"


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("scannet", {}, "layers.0.blocks.0.attn.relative_pos_query_table has shape [64, 1, 16, 3]"),
        ("s3dis_swin", {}, "relative_pos_query_table"),
        ("s3dis", {QKV: None}, f"no tensor {QKV}"),
        ("s3dis", {QKV: torch.zeros(5, 5)}, f"{QKV} has shape [5, 5]"),
        ("s3dis", {"extra.weight": torch.zeros(1)}, "extra.weight"),
        (
            "s3dis",
            {"classifier.3.weight": torch.zeros(7, 16), "classifier.3.bias": torch.zeros(7)},
            "for 7 classes, not 13",
        ),
        ("s3dis", {"stem_layer.0.kpconv.weight": torch.zeros(15, 3, 16)}, "for 3 input channels, not 6"),
        ("s3dis_decoder", {}, "has a query decoder"),
        ("s3dsi", {}, "Did you mean 's3dis'"),
    ],
)
def test_a_file_that_does_not_fit_names_the_tensor(shared, tmp_path, capsys, recipe, change, message):
    weights = {
        name: tensor for name, tensor in (Golden.load(shared, "s3dis").weights | change).items() if tensor is not None
    }
    assert run_import(save_as_the_authors(tmp_path / "in.pth", weights), tmp_path / "out.ckpt", recipe) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out.ckpt").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("zipped", "message"), [(True, "tensors, arrays and numbers"), (False, "could run code")])
def test_pickled_code_is_not_run(tmp_path, capsys, zipped, message):
    content = {"state_dict": {}, "hook": Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "in.pth", _use_new_zipfile_serialization=zipped)
    assert run_import(tmp_path / "in.pth", tmp_path / "out.ckpt", "s3dis") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_other_files_are_refused(tmp_path, capsys):
    (tmp_path / "junk").write_text("<html>Sign in to download</html>")
    torch.save([1, 2], tmp_path / "list")
    torch.save({"stratformer": {}}, tmp_path / "ours")
    for name, output, message in [
        ("absent", "out", "is not a file"),
        ("junk", "out", "not a torch file"),
        ("list", "out", "holds a list"),
        ("ours", "out", "checkpoint already"),
        ("list", "list", "the input itself"),
    ]:
        assert run_import(tmp_path / name, tmp_path / output, "s3dis") == 2
        assert message in capsys.readouterr().err
