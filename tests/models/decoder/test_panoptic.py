import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stratformer.errors import InputError
from stratformer.inference.instances.extraction import extract_instances
from stratformer.losses import PanopticLoss
from stratformer.models import PanopticSegmenter
from stratformer.models.heads.decoder.masks import MaskField
from stratformer.models.heads.decoder.visibility import keys_in_masks
from stratformer.ops.scenes import scene_of_rows
from tests.models.decoder.tiny import BACKBONE, RECIPES, batch_of, gradients, loss_settings, scene, tiny_model

UNLABELLED = {"labels": torch.full((30,), -1), "instances": torch.full((30,), -1)}
DEGENERATE = {
    "no instance": [scene(40, objects=0)],
    "one class": [scene(30) | {"labels": torch.ones(30).long(), "instances": torch.zeros(30).long()}],
    "no label": [scene(30) | UNLABELLED],
    "more objects than queries": [scene(120, objects=20)],
    "fewer points than queries": [scene(3), scene(1)],
    "one point": [scene(1)],
    "an empty scene": [scene(0), scene(20), scene(0)],
    "one position": [scene(30) | {"xyz": torch.ones(30, 3)}],
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_scenes_give_every_parameter_a_finite_gradient_and_evaluate(recipe, case):
    model, batch = tiny_model(**RECIPES[recipe]), batch_of(*DEGENERATE[case])
    terms = PanopticLoss(**loss_settings(model))(model(batch), batch)
    terms["loss"].backward()
    assert all(term.isfinite() for term in terms.values())
    assert [name for name, grad in gradients(model).items() if grad is None or not grad.isfinite().all()] == []
    results = extract_instances(model.eval()(batch))
    assert [len(result.instance) for result in results] == batch.offsets.diff().tolist()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scene_does_not_depend_on_its_batch_mates(recipe):
    model = tiny_model(**RECIPES[recipe]).eval()
    (alone,) = model(batch_of(scene(80))).predictions
    (among,) = model(batch_of(scene(200), scene(80), scene(3))).predictions
    torch.testing.assert_close(among.mask_logits[200:280], alone.mask_logits, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(among.class_logits[1], alone.class_logits[0], rtol=1e-4, atol=1e-5)


def test_no_tensor_grows_with_scenes_times_the_longest_scene():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
            return result

    model, sizes = tiny_model(), []
    for small_scenes in (1, 50):
        batch = batch_of(scene(1000), *[scene(2)] * small_scenes, model=model)
        with Largest() as largest:
            PanopticLoss()(model(batch), batch)["loss"].backward()
        sizes.append(largest.size)
    assert sizes[1] < 1.5 * sizes[0]


def test_the_number_of_queries_can_change_after_training_and_spare_ones_are_flagged():
    model, batch = tiny_model(queries="points").eval(), batch_of(scene(50), scene(8))
    few = model(batch)
    model.num_queries = 11
    many = model(batch)
    assert many.predictions[0].mask_logits.shape == (58, 11)
    assert many.used.sum(1).tolist() == [11, 8]
    assert torch.equal(many.seeds[:, :6], few.seeds)
    rebuilt = PanopticSegmenter(**model.arguments).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(batch).predictions[0].mask_logits, many.predictions[0].mask_logits)
    with pytest.raises(InputError, match="cannot change"):
        tiny_model(**RECIPES["learned"]).num_queries = 11


def test_seeds_lie_on_the_points_that_the_semantic_head_takes_for_things():
    model, batch = tiny_model().eval(), batch_of(scene(100), scene(60))
    model.head.register_forward_hook(lambda *_: 9 * torch.eye(3)[batch.labels])
    assert (batch.labels[model(batch).seeds] > 0).all()


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_points_share_their_logits_within_a_superpoint_of_one_scene(pooling):
    batch = batch_of(scene(60), scene(50))
    batch.superpoints[:2] = -1
    logits = tiny_model(superpoints=pooling).eval()(batch).predictions[0].mask_logits
    keys = torch.stack([scene_of_rows(batch.offsets, 110), batch.superpoints], dim=1)
    together = (keys[:, None] == keys).all(2) & (batch.superpoints >= 0) | torch.eye(110, dtype=torch.bool)
    assert torch.equal((logits[:, None] - logits).abs().amax(2) < 1e-5, together)


def test_a_key_cap_draws_a_fresh_subset_per_scene_and_unblocks_only_within_it():
    offsets = torch.tensor([0, 40, 43])
    field = MaskField(torch.zeros(43, 1), None, offsets, scene_of_rows(offsets, 43))
    logits = torch.tensor([1.0, -1.0]).expand(43, 2)  # one query wants every key, the other none
    torch.manual_seed(0)
    first, second = (keys_in_masks(logits, field, torch.ones(2, 2, dtype=torch.bool), 5).mask for _ in range(2))
    assert [int(row.sum()) for row in first.split([40, 40, 3, 3])] == [5, 5, 3, 3]
    assert torch.equal(first[:40], first[40:80])
    assert not torch.equal(first, second)


@pytest.mark.parametrize("option", [{"max_keys": [2, 4]}, {"dropout": 0.3}])
def test_key_caps_and_dropout_act_in_training_only(option):
    batch = batch_of(scene(200))
    for training in (True, False):
        plain, changed = (tiny_model(**o).train(training)(batch).predictions[-1].mask_logits for o in ({}, option))
        assert torch.equal(plain, changed) != training


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ({"num_querys": 3}, "num_querys"),
        ({"num_queries": 0}, "num_queries"),
        ({"queries": "learned"}, "no seed"),
        ({"queries": "random"}, "'things', 'points' or 'learned'"),
        ({"heads": 3}, "multiple"),
        ({"max_keys": [5]}, "2 attended levels"),
        ({"max_keys": 5}, "list"),
    ],
)
def test_bad_settings_are_named(decoder, message):
    with pytest.raises(InputError, match=message):
        tiny_model(**decoder)


def test_missing_things_and_superpoints_are_named():
    with pytest.raises(InputError, match="thing: true"):
        PanopticSegmenter(3, 3, [], BACKBONE)
    with pytest.raises(InputError, match="below 3"):
        PanopticSegmenter(3, 3, [3], BACKBONE)
    batch = batch_of(scene(9))
    batch.superpoints = None
    with pytest.raises(InputError, match="superpoint_field"):
        tiny_model(superpoints="mean")(batch)


def test_an_anchor_moves_toward_the_votes_inside_its_mask_and_stays_if_there_are_none():
    votes = torch.tensor([[4.0, 0, 0]] * 3 + [[9.0, 9, 9]])
    field = MaskField(torch.zeros(4, 1), votes, torch.tensor([0, 4]), torch.zeros(4).long())
    logits = torch.tensor([[30.0, -1]] * 3 + [[-1, -1]])
    assert field.recentre(torch.zeros(1, 2, 3), logits).tolist() == [[[3, 0, 0], [0, 0, 0]]]
