from dataclasses import replace

import pytest
import torch

from stratformer.errors import InputError
from stratformer.losses import PanopticLoss
from stratformer.models import PanopticOutput, QueryPrediction
from tests.models.decoder.tiny import RECIPES, batch_of, gradients, loss_settings, scene, tiny_model

SURE = 30.0


def labelled(labels, instances):
    xyz = torch.arange(len(labels)).float()[:, None] * torch.tensor([1.0, 0, 0])
    return batch_of({"xyz": xyz, "features": xyz, "labels": torch.tensor(labels), "instances": torch.tensor(instances)})


def output_for(batch, masks, classes, seeds, **others):
    """One scene's output that is sure of `masks` [Q, N] and `classes` [Q], where 2 is "no object"."""
    class_logits = SURE * torch.eye(3)[classes][None]
    prediction = QueryPrediction(class_logits, SURE * (2 * torch.tensor(masks).T - 1.0), others.pop("iou_logits", None))
    seeds = torch.tensor([seeds])
    fields = {"centres": None, "segments": None, "thing_classes": (1, 2), "voxel_size": 1.0, **others}
    semantic = SURE * torch.eye(3)[batch.labels]
    return PanopticOutput(semantic, [prediction], seeds >= 0, seeds, xyz=batch.xyz, offsets=batch.offsets, **fields)


def test_several_queries_may_answer_for_the_object_that_holds_their_seeds():
    batch = labelled([0, 1, 1, 2, 2], [-1, 7, 7, 3, 3])
    first, second, nothing = [0, 1, 1, 0, 0], [0, 0, 0, 1, 1], [1, 0, 0, 0, 0]
    output = output_for(batch, [first, first, second, nothing], classes=[0, 0, 1, 2], seeds=[1, 2, 4, 0])
    assert PanopticLoss()(output, batch)["loss"] < 1e-6
    assert PanopticLoss(assignment="hungarian")(output, batch)["class"] > 0.5  # the duplicate is now an error
    assert PanopticLoss()(replace(output, seeds=torch.tensor([[3, 2, 1, 0]])), batch)["dice"] > 0.5


def test_an_object_weighs_the_same_however_many_seeds_it_holds():
    batch = labelled([1, 1, 1, 1], [0, 0, 0, 1])
    right, wrong = [1, 1, 1, 0], [0, 0, 0, 0]
    few = PanopticLoss()(output_for(batch, [right, wrong], [0, 0], [0, 3]), batch)
    many = PanopticLoss()(output_for(batch, [right] * 3 + [wrong], [0] * 4, [0, 1, 2, 3]), batch)
    assert few["dice"] == pytest.approx(0.25) == many["dice"]


def test_unused_queries_and_those_on_unlabelled_seeds_are_neither_right_nor_wrong():
    batch = labelled([1, 1, -1, 1], [0, 0, -1, -1])
    output = output_for(batch, [[1, 1, 0, 0], *[[1, 0, 1, 1]] * 3], classes=[0, 1, 1, 1], seeds=[0, 2, 3, -1])
    assert PanopticLoss()(output, batch)["loss"] < 1e-6


def test_an_object_of_no_known_class_has_a_mask_loss_only_and_stuff_has_no_objects():
    batch = labelled([-1, -1, 0, 0], [4, 4, 5, 5])
    terms = PanopticLoss(assignment="hungarian")(output_for(batch, [[1, 0, 0, 0]], [1], [0]), batch)
    assert (terms["class"], terms["dice"]) == (0, pytest.approx(0.25))


def test_the_iou_head_learns_the_iou_of_its_own_mask():
    batch, expected = labelled([1] * 4, [0] * 4), torch.logit(torch.tensor([[0.75]])).requires_grad_()
    PanopticLoss()(output_for(batch, [[1, 1, 1, 0]], [0], [0], iou_logits=expected), batch)["iou"].backward()
    assert expected.grad.abs() < 1e-6


def test_votes_are_measured_in_units_of_the_objects_and_ignored_on_stuff():
    batch = labelled([1, 1, 0], [0, 0, -1])
    centres = torch.tensor([[0.5, 0, 0], [0.5, 0, 3], [9, 9, 9]])
    terms = PanopticLoss()(output_for(batch, [[1, 1, 0]], [0], [0], centres=centres), batch)
    assert terms["votes"] == pytest.approx((3 / 2) / (0.5 + 1))


def test_a_superpoint_counts_once_and_belongs_to_each_object_that_it_touches():
    batch = labelled([1, 1, 1, 1, 0], [0, 0, 0, 1, -1])
    segments = torch.tensor([5, 5, 2, 2, 0])
    right = output_for(batch, [[1, 1, 1, 1, 0], [0, 0, 1, 1, 0]], [0, 0], [0, 3], segments=segments)
    assert PanopticLoss()(right, batch)["loss"] < 1e-6
    wrong = output_for(batch, [[0, 0, 1, 1, 0]], [0], [0], segments=segments)
    assert PanopticLoss()(wrong, batch)["bce"] == pytest.approx(SURE / 3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_loss_ignores_batch_size_and_parts_add_up_to_the_joined_batch(recipe):
    model = tiny_model(**RECIPES[recipe])
    model.backbone.eval(), model.head.eval()  # frozen norms
    criterion, scenes = PanopticLoss(**loss_settings(model)), [scene(90), scene(30, objects=0), scene(50)]
    once, twice = (criterion(model(batch), batch) for batch in (batch_of(*scenes), batch_of(*scenes, *scenes)))
    torch.testing.assert_close(once, twice, rtol=1e-4, atol=1e-5)

    once["loss"].backward()
    joined = gradients(model)
    model.zero_grad()
    for part in (batch_of(scenes[0]), batch_of(*scenes[1:])):
        criterion(model(part), part, criterion.counts(batch_of(*scenes)))["loss"].backward()
    torch.testing.assert_close(gradients(model), joined, rtol=1e-3, atol=1e-4)


def test_a_non_finite_output_gives_a_non_finite_loss_for_the_trainer_to_skip():
    batch = labelled([1, 1], [0, 0])
    output = output_for(batch, [[torch.nan, 1]], [0], [0])
    assert PanopticLoss(assignment="hungarian")(output, batch)["loss"].isnan()


def test_mistakes_are_named():
    batch = batch_of(scene(20))
    with pytest.raises(InputError, match="assignment=hungarian"):
        PanopticLoss()(tiny_model(**RECIPES["learned"])(batch), batch)
    with pytest.raises(InputError, match="instance_field"):
        PanopticLoss()(tiny_model()(batch), replace(batch, instances=None))
    with pytest.raises(InputError, match="'seeds' or 'hungarian'"):
        PanopticLoss(assignment="nearest")
    with pytest.raises(InputError, match="dice_weight"):
        PanopticLoss(dice_weight=-1)
