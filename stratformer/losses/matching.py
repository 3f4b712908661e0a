"""Which query answers for which object."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor


class Targets(NamedTuple):
    """A scene's T objects over R rows: `masks` bool [T, R] and `classes` [T], where -1 is an object of no known class.

    For seed assignment, `of_seeds` [Q] holds the object at each query's seed, `NO_OBJECT` or `UNKNOWN`.
    """

    masks: Tensor
    classes: Tensor
    of_seeds: Tensor | None = None


class Assignment(NamedTuple):
    """Query `queries[i]` answers for object `targets[i]`. The queries ascend."""

    queries: Tensor
    targets: Tensor


NO_OBJECT = -1
UNKNOWN = -2  # the seed is unlabelled, so its query is neither right nor wrong


@torch.no_grad()
def matching_costs(
    class_logits: Tensor, mask_logits: Tensor, targets: Targets, weights: tuple[float, float, float]
) -> Tensor:
    """The float32 [Q, T] sum of the class, BCE and dice costs, for logits [Q, things + 1] and [R, Q]."""
    with torch.autocast(mask_logits.device.type, enabled=False):
        logits, truth = mask_logits.float().T, targets.masks.float().T
        # softplus(-m) = softplus(m) - m, so one product serves the positives and the negatives.
        bce = (F.softplus(logits).sum(1, keepdim=True) - logits @ truth) / max(len(truth), 1)
        inside = logits.sigmoid()
        dice = 1 - (2 * inside @ truth + 1) / (inside.sum(1, keepdim=True) + truth.sum(0) + 1)
        probability = torch.where(targets.classes >= 0, class_logits.float().softmax(1)[:, targets.classes], 1)
        return -weights[0] * probability + weights[1] * bce + weights[2] * dice


def match_cheapest(costs: Tensor, used: Tensor) -> Assignment:
    """Pair the `used` [Q] queries and the objects one to one at the least total of `costs` [Q, T]."""
    candidates = used.nonzero().flatten()
    # SciPy refuses non-finite costs. Any pairing does then: the loss is non-finite too, and the trainer sees that.
    rows, columns = linear_sum_assignment(costs[candidates].nan_to_num(0, 0, 0).cpu().numpy())
    return Assignment(
        candidates[torch.as_tensor(rows, device=used.device)], torch.as_tensor(columns, device=used.device)
    )


def match_seeds(of_seeds: Tensor) -> Assignment:
    """Give each query the object that holds its seed; several queries may share one."""
    queries = (of_seeds >= 0).nonzero().flatten()
    return Assignment(queries, of_seeds[queries])
