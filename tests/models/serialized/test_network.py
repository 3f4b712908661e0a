import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from stratformer.errors import InputError
from stratformer.models import SemanticSegmenter
from stratformer.training.config.command import compose
from tests.checkpoint.scans import PANOPTIC, train, write_scans
from tests.models.scenes import SERIALIZED, batch_of, logits_and_gradients, scene


def model_of(variant, **changes):
    torch.manual_seed(0)
    return SemanticSegmenter(4, 5, SERIALIZED[variant] | changes)


def with_geometry(model, *scenes):
    batch = batch_of(*scenes)
    batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)
    return pickle.loads(pickle.dumps(batch))


@pytest.mark.parametrize("variant", ["ptv3_rpe", "utonia"])
@torch.no_grad()
def test_the_order_of_the_rows_does_not_matter_even_where_they_share_voxels(variant):
    model, (xyz, features), order = model_of(variant).eval(), scene(300), torch.randperm(300)
    assert len(model.geometry_builder(xyz, [0, 300]).levels[0].xyz) < 300
    torch.testing.assert_close(model(batch_of((xyz[order], features[order]))), model(batch_of((xyz, features)))[order])


@pytest.mark.parametrize("variant", ["ptv3_2023", "utonia", "litept"])
def test_checkpointing_changes_no_bit(variant):
    batch = batch_of(scene(200), scene(60))
    results = (logits_and_gradients(model_of(variant, activation_checkpointing=on), batch) for on in (False, True))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("shuffle", [False, True])
@torch.no_grad()
def test_curves_are_shuffled_only_in_training(shuffle):
    model, batch = model_of("ptv3", drop_path=0, shuffle=shuffle), batch_of(scene(200))
    assert torch.equal(model(batch), model(batch)) != shuffle
    assert torch.equal(model.eval()(batch), model(batch))


def test_drop_path_rises_over_the_encoder_and_falls_over_the_decoder():
    backbone = model_of("ptv3", drop_path=0.5).backbone
    rates = [block.transformer.drop_path for stage in (*backbone.encoder, *backbone.decoder[::-1]) for block in stage]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.25, 0])


def test_forward_reads_no_values_so_a_device_never_waits():
    model = model_of("utonia")
    batch = with_geometry(model, scene(100), scene(50))
    assert logits_and_gradients(model.to("meta"), batch.to("meta"))[0].shape == (150, 5)


def test_one_graph_serves_batches_of_any_size_and_agrees_with_eager():
    torch.compiler.reset()
    small = {"channels": [12, 12], "depths": [1, 1], "heads": [1, 1], "attention_levels": [1], "drop_path": 0}
    model = model_of("litept", **small, decoder_channels=[12], decoder_depths=[0], decoder_heads=[1])
    counter = CompileCounter()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for scenes in ([scene(200), scene(70)], [scene(90), scene(0), scene(1), scene(310)], [scene(150)]):
        batch, results = with_geometry(model, *scenes), []
        for forward in (model, compiled):
            torch.manual_seed(1)
            results.append(logits_and_gradients(model, batch, forward))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("preset", "in_channels", "millions"), [("ptv3", 6, 46.2), ("litept", 6, 12.7), ("sonata", 9, 108.5)]
)
def test_presets_have_the_published_sizes(preset, in_channels, millions):
    backbone = compose("train", [f"model/backbone={preset}", "data.voxel_size=0.02"])["model"]["backbone"]
    with torch.device("meta"):
        model = SemanticSegmenter(in_channels, 20, backbone)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_the_loader_gives_each_of_its_voxels_a_row(tmp_path, monkeypatch):
    sizes, encode = [], SemanticSegmenter._encode

    def watched(model, batch):
        sizes.append((batch.num_points, len(batch.geometry.levels[0].xyz)))
        return encode(model, batch)

    monkeypatch.setattr(SemanticSegmenter, "_encode", watched)
    options = "model/backbone=ptv3_small", *PANOPTIC, "data.crop_points=300"
    assert train(write_scans(tmp_path / "scans"), tmp_path / "run", *options) == 0
    assert len(sizes) > 2 and all(voxels >= 0.99 * points for points, voxels in sizes)


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("ptv3", {"variant": "ptv4"}, "model.backbone.variant='ptv4'"),
        ("ptv3", {"decoder_depths": [1]}, "decoder_depths .* one entry per level"),
        ("ptv3", {"attention_levels": [1]}, "attention_levels"),
        ("ptv3", {"rope_base": 10}, "no rotary positions"),
        ("litept", {"attention_levels": [3]}, "attention_levels"),
        ("utonia", {"heads": [1, 3, 2]}, "multiple of 6, but level 1"),
    ],
)
def test_bad_settings_are_named(variant, change, message):
    with pytest.raises(InputError, match=message):
        SemanticSegmenter(4, 5, SERIALIZED[variant] | change)
