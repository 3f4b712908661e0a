import numpy as np
import pytest
import torch

from stratformer.losses import PanopticLoss
from stratformer.losses.matching import Targets, matching_costs
from stratformer.models import QueryPrediction


def assert_close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual.detach(), expected, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("case", range(7))
def test_costs_matches_losses_and_gradients_are_those_of_mask3d(shared, case):
    golden = np.load(shared / "golden/set_loss.npz")

    def tensor(name):
        return torch.from_numpy(golden[f"c{case}_{name}"])

    sets = PanopticLoss(assignment="hungarian", reduction="mask3d").sets
    scenes = range(int(tensor("num_scenes")))
    targets = [Targets(tensor(f"s{j}_target_masks"), tensor(f"s{j}_target_classes").long()) for j in scenes]
    total = 0
    for layer in range(int(tensor("num_layers"))):
        classes = tensor(f"l{layer}_class_logits").requires_grad_()
        masks = [tensor(f"l{layer}_s{j}_mask_logits").requires_grad_() for j in scenes]
        used = torch.ones(classes.shape[:2], dtype=torch.bool)
        for j in scenes:
            assert_close(matching_costs(classes[j], masks[j], targets[j], (2, 5, 2)), tensor(f"l{layer}_s{j}_cost"))
            pairs = sets.assign(classes[j], masks[j], used[j], targets[j])
            assert pairs.queries.tolist() == tensor(f"l{layer}_s{j}_match_query").tolist()
            assert pairs.targets.tolist() == tensor(f"l{layer}_s{j}_match_target").tolist()

        terms = sets.terms(
            QueryPrediction(classes, torch.cat(masks)), used, list(map(len, masks)), targets, len(scenes)
        )
        for name in ("class", "bce", "dice"):
            assert_close(terms[name], tensor(f"l{layer}_loss_{name}"))
        loss = sets.weighted(terms)
        loss.backward()
        total += loss
        assert_close(classes.grad, tensor(f"l{layer}_grad_class_logits"), atol=1e-7)
        for j in scenes:
            assert_close(masks[j].grad, tensor(f"l{layer}_s{j}_grad_mask_logits"), atol=1e-7)
    assert_close(total, tensor("total"))
