from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from torch import nn

from stratformer import PointBatch
from stratformer.errors import InputError
from stratformer.layers import WindowBlock
from stratformer.models import SemanticSegmenter
from stratformer.slots import own_classes
from tests.models.scenes import TINY, VARIANTS, batch_of, logits_and_gradients, scene, tiny_model

variants = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


@variants
@torch.no_grad()
def test_logits_do_not_depend_on_batch_mates(variant):
    model = tiny_model(**variant).eval()
    moved = scene(90)[0] - 7.3, scene(90)[1]
    scenes = scene(300), scene(0), scene(1), moved, scene(2), (torch.ones(40, 3), scene(40)[1]), scene(0)
    alone = torch.cat([model(batch_of(one)) for one in scenes])
    assert alone.isfinite().all()
    torch.testing.assert_close(model(batch_of(*scenes)), alone, rtol=0, atol=1e-5)


@torch.no_grad()
def test_logits_follow_their_rows_when_all_but_the_first_are_shuffled():
    model, (xyz, features) = tiny_model().eval(), scene(200)
    order = torch.cat([torch.tensor([0]), 1 + torch.randperm(199)])
    torch.testing.assert_close(model(batch_of((xyz[order], features[order]))), model(batch_of((xyz, features)))[order])


@torch.no_grad()
def test_with_layer_norm_batch_mates_do_not_matter_in_training_either():
    model = tiny_model(norm="layer", level0_attention=False).train()
    torch.testing.assert_close(model(batch_of(scene(80), scene(30)))[:80], model(batch_of(scene(80))))


@pytest.mark.parametrize("factor", [2.0**-10, 2.0**10])
@torch.no_grad()
def test_own_models_work_in_any_unit(factor):
    # Without coarser levels, since the 1e-8 that the interpolation adds to distances is a length.
    one_level, (xyz, features) = {"channels": [16], "depths": [2], "heads": [1]}, scene(200)
    scaled = tiny_model(**one_level, voxel_size=TINY["voxel_size"] * factor).eval()(batch_of((xyz * factor, features)))
    torch.testing.assert_close(scaled, tiny_model(**one_level).eval()(batch_of((xyz, features))))


@variants
def test_training_repeats_bit_for_bit_with_and_without_checkpointing(variant):
    batch, results, before = batch_of(scene(900), scene(100)), [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for recompute in (False, False, True):
            model = tiny_model(**variant, drop_path=0.3, activation_checkpointing=recompute)
            results.append(logits_and_gradients(model, batch))
    finally:
        torch.set_num_threads(before)
    assert all(gradient is not None for gradient in results[0][1].values())
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@variants
@pytest.mark.parametrize("size", [0, 1])
def test_training_on_one_point_or_none_leaves_the_norm_statistics(variant, size):
    model = tiny_model(**variant)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    logits, gradients = logits_and_gradients(model, batch_of(scene(size)))
    assert logits.shape == (size, 5) and all(value.isfinite().all() for value in (logits, *gradients.values()))
    torch.testing.assert_close(dict(model.named_buffers()), before)


@variants
def test_bfloat16_autocast_and_float64_stay_near_float32(variant):
    model, batch = tiny_model(**variant).eval(), batch_of(scene(300))
    expected, _ = logits_and_gradients(model, batch)
    logits, gradients = logits_and_gradients(model, batch, torch.autocast("cpu", torch.bfloat16)(model))
    assert logits.dtype == torch.bfloat16 and all(gradient.isfinite().all() for gradient in gradients.values())
    assert (logits - expected).abs().mean() < 0.03 * expected.abs().mean()
    torch.testing.assert_close(model.double()(batch).float(), expected)


def test_forward_reads_no_values_so_a_device_never_waits():
    model, batch = tiny_model(level0_attention=False, drop_path=0.1), batch_of(scene(100), scene(50))
    batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)
    logits, gradients = logits_and_gradients(model.to("meta"), batch.to("meta"))
    assert logits.shape == (150, 5) and all(gradient.is_meta for gradient in gradients.values())


def test_drop_path_rises_over_all_listed_blocks():
    stages = tiny_model(drop_path=0.4, level0_attention=False).backbone.stages
    assert [block.drop_path for stage in stages for block in stage.blocks] == pytest.approx([0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("name", "classes", "entries"),
    [
        ("s3dis", 13, 8_022_970),
        ("swin_s3dis", 13, 7_367_194),
        ("scannet", 20, 18_798_662),
        ("swin_scannet", 20, 17_204_582),
    ],
)
def test_published_recipes_have_the_original_parameter_counts(name, classes, entries):
    with initialize_config_dir(str(Path(__file__).parents[3] / "configs"), version_base=None):
        backbone = compose(f"model/backbone/{name}", ["+data.voxel_size=0.04"]).model.backbone
    with torch.device("meta"):
        model = SemanticSegmenter(6, classes, backbone)
    kernel_points = sum(buffer.numel() for key, buffer in model.named_buffers() if key.endswith("kernel_points"))
    unused_norm = 0 if backbone.level0_attention else 2 * backbone.channels[0]
    assert sum(parameter.numel() for parameter in model.parameters()) + kernel_points + unused_norm == entries


class ValuesOnly(nn.Module):
    def __init__(self, channels, heads, bins, gain):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))

    def forward(self, qkv, windows):
        return self.gain * qkv[:, 2]


class GatedBlock(WindowBlock):
    def __init__(self, gate, **arguments):
        super().__init__(**arguments)
        self.gate = nn.Parameter(torch.tensor(gate))

    def forward(self, features, windows):
        return self.gate * super().forward(features, windows)


def test_own_attention_and_block_are_built_with_their_options_and_trained():
    attention, block = (
        {"_target_": f"{__name__}.ValuesOnly", "gain": 2.0},
        {"_target_": f"{__name__}.GatedBlock", "gate": 0.5},
    )
    model = SemanticSegmenter(4, 5, TINY | {"attention": attention, "block": block})
    first = model.backbone.stages[0].blocks[0]
    logits_and_gradients(model, batch_of(scene(50)))
    assert (first.gate, first.attention.gain) == (0.5, 2) and first.gate.grad != 0 and first.attention.gain.grad != 0
    assert own_classes(model.arguments) == [attention["_target_"], block["_target_"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": [1, 5, 2]}, r"heads\[1\]=5 must divide channels\[1\]=24"),
        ({"depths": [1, 1]}, "one entry per level"),
        ({"channels": 16}, "model.backbone.channels=16 .*list"),
        ({"voxel_size": None}, "voxel_size=None .*number"),
        ({"sparse_key_scale": -1}, "sparse_key_scale=-1"),
        ({"norm": "group"}, "norm='group' .*'batch' or 'layer'"),
        ({"drop_path": 1}, "drop_path=1 "),
        ({"widths": [16]}, "no setting 'model.backbone.widths'"),
        ({"pattern": "curve"}, "pattern='curve' .*dictionary"),
        ({"pattern": {"_target_": "nowhere.Curve"}}, "nowhere.Curve cannot be imported"),
        ({"attention": {"_target_": f"{__name__}.ValuesOnly"}}, "cannot be built as ValuesOnly.*'gain'"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(InputError, match=message):
        SemanticSegmenter(4, 5, TINY | change)


def test_bad_batches_are_named():
    model, (xyz, features), offsets = tiny_model(), scene(20), torch.tensor([0, 20])
    for arguments, message in [
        ((xyz, features[:, :3], offsets), "takes 4 features per point, got 3"),
        ((xyz, features[:9], offsets), r"features must have shape \[20, channels\]"),
        ((xyz.numpy(), features, offsets), "xyz must be a torch.Tensor"),
        ((xyz, features, offsets[1:]), "offsets must start at 0"),
        ((xyz / 0, features, offsets), "not finite"),
        ((xyz, features, offsets, model.geometry_builder(xyz[:9], [0, 9])), "another batch or model"),
    ]:
        with pytest.raises(InputError, match=message):
            model(PointBatch(*arguments))
