import pytest
import torch

from examples.curve_patches import CurvePatches, z_order
from stratformer.cli.main import main
from stratformer.geometry import LevelPoints
from tests.models.scenes import batch_of, scene, tiny_model
from tests.training.runs import ROOT, SEMANTIC, TINY, load, metrics, run_process

PLUGINS = {
    "pattern": {"_target_": "examples.curve_patches.CurvePatches", "patch_size": 8},
    "attention": {"_target_": "examples.curve_patches.PairBiasAttention"},
}


def test_the_curve_finishes_one_octant_before_the_next():
    cells = torch.cartesian_prod(*[torch.arange(4.0)] * 3)
    octants = (cells[z_order(cells, 1.0)] // 2).view(8, 8, 3)
    assert (octants == octants[:, :1]).all()


def test_patches_have_the_fixed_size_and_end_with_their_scene():
    batch = batch_of(scene(20), scene(0), scene(3))
    even, odd = CurvePatches(8)(LevelPoints(batch.xyz, batch.offsets, 0, 0.05, 2, farthest=None))
    assert even.pattern.query_offsets.diff().tolist() == [8, 8, 4, 3]
    assert odd.pattern.query_offsets.diff().tolist() == [4, 8, 8, 3]


@torch.no_grad()
def test_logits_do_not_depend_on_batch_mates():
    model, scenes = tiny_model(**PLUGINS).eval(), (scene(100), scene(0), scene(1), scene(37))
    torch.testing.assert_close(model(batch_of(*scenes)), torch.cat([model(batch_of(one)) for one in scenes]))


@pytest.mark.slow
def test_trains_through_the_script_and_evaluates(tmp_path, capsys):
    overrides = *TINY[1:], *SEMANTIC, "loader.workers=1"
    example = ROOT / "examples" / "curve_patches.yaml"
    status, output = run_process(
        ROOT / "scripts" / "train.py", f"experiment={example}", f"run_dir={tmp_path}", *overrides
    )
    assert status == 0, output
    checkpoint = load(tmp_path)
    assert "model.backbone.stages.0.blocks.0.attention.bias.2.weight" in checkpoint["state_dict"]
    moments = [state["exp_avg"] for state in checkpoint["optimizer_states"][0]["state"].values()]
    assert [bool(moment.any()) for moment in moments if moment.shape == (1, 16)] == [True, True]  # both biases learn

    best = tmp_path / "checkpoints" / "best.ckpt"
    evaluate = ["evaluate", f"checkpoint={best}", f"run_dir={tmp_path / 'val'}"]
    assert main(evaluate) != 0 and "allow_import" in capsys.readouterr().err
    assert main([*evaluate, "allow_import=true"]) == 0
    assert metrics(tmp_path / "val")["miou"] == pytest.approx(metrics(tmp_path)["miou"])
