import pytest
import torch
import torch.nn.functional as F

from stratformer.errors import InputError
from stratformer.losses import SemanticLoss
from stratformer.structures.batch import PointBatch

WEIGHTS = [0.5, 1.0, 3.0, 2.0]


def batch_of(*labels):
    labels = [torch.as_tensor(scene, dtype=torch.int64) for scene in labels]
    offsets = torch.tensor([0, *map(len, labels)]).cumsum(0)
    xyz = torch.zeros(int(offsets[-1]), 3)
    return PointBatch(xyz, xyz, offsets, labels=torch.cat(labels))


def random_case(*sizes):
    generator = torch.Generator().manual_seed(0)
    labels = [torch.randint(-1, 4, (size,), generator=generator) for size in sizes]
    return torch.randn(sum(sizes), 4, generator=generator, dtype=torch.float64, requires_grad=True), labels


def lovasz_by_definition(probabilities, labels):
    """The integral over t of the Jaccard loss of the points whose error exceeds t, averaged over present classes."""
    probabilities, labels = probabilities[labels >= 0], labels[labels >= 0]
    losses = []
    for index in labels.unique():
        truth = labels == index
        errors = (truth.double() - probabilities[:, index]).abs()
        levels = F.pad(errors.sort().values, (1, 0))
        wrong = errors > levels[:-1, None]
        losses.append((levels.diff() * wrong.sum(1) / (wrong | truth).sum(1)).sum())
    return torch.stack(losses).mean()


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_is_torchs(weights, smoothing):
    logits, labels = random_case(30, 11)
    weight = weights and torch.tensor(weights, dtype=torch.float64)
    expected = F.cross_entropy(logits, torch.cat(labels), weight, ignore_index=-1, label_smoothing=smoothing)
    torch.testing.assert_close(SemanticLoss(weights, smoothing)(logits, batch_of(*labels))["loss"], expected)


def test_lovasz_is_the_mean_over_scenes_of_its_definition():
    logits, labels = random_case(25, 6)
    terms = SemanticLoss(lovasz_weight=2.0)(logits, batch_of(*labels))
    scenes = zip(logits.softmax(1).split([25, 6]), labels, strict=True)
    expected = torch.stack([lovasz_by_definition(*scene) for scene in scenes]).mean()
    torch.testing.assert_close(terms["lovasz"], expected)
    torch.testing.assert_close(terms["loss"], terms["cross_entropy"] + 2 * expected)
    gradients = [torch.autograd.grad(loss, logits, retain_graph=True) for loss in (terms["lovasz"], expected)]
    torch.testing.assert_close(*gradients)


def test_shares_of_unequal_batches_add_up_to_the_joined_loss():
    logits, labels = random_case(40, 3, 9)
    labels[1] = torch.full((3,), -1)
    criterion = SemanticLoss(WEIGHTS, 0.1, 1.0)
    batches = [batch_of(scene) for scene in labels]
    counts = [criterion.counts(batch) for batch in batches]
    totals = {name: sum(count[name] for count in counts) for name in counts[0]}
    parts = zip(logits.split([40, 3, 9]), batches, strict=True)
    shares = sum(criterion(part, batch, totals)["loss"] for part, batch in parts)
    torch.testing.assert_close(shares, criterion(logits, batch_of(*labels))["loss"])


def test_a_batch_without_labelled_points_gives_zero_loss_and_gradient():
    logits = torch.ones(3, 4, requires_grad=True)
    loss = SemanticLoss(WEIGHTS, 0.1, 1.0)(logits, batch_of([-1, -1, -1], []))["loss"]
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_a_partial_label_costs_the_surprise_of_its_set():
    logits, batch = random_case(3)[0], batch_of([2, -1, -1])
    batch.candidates = torch.tensor([[0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]], dtype=torch.bool)
    probabilities = logits.softmax(1)
    expected = -(3 * probabilities[0, 2].log() + 1.75 * probabilities[1, [0, 2]].sum().log()) / 4.75
    loss = SemanticLoss(WEIGHTS)(logits, batch)["loss"]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))


@pytest.mark.parametrize(("predicted", "is_wrong"), [(0, False), (1, False), (2, True)])
def test_lovasz_counts_a_partial_label_only_against_the_classes_outside_it(predicted, is_wrong):
    batch = batch_of([0, 2, -1])
    batch.candidates = torch.tensor([[0, 0, 0], [0, 0, 0], [1, 1, 0]], dtype=torch.bool)
    logits = 50.0 * F.one_hot(torch.tensor([0, 2, predicted]), 3)
    assert SemanticLoss(lovasz_weight=1.0)(logits, batch)["lovasz"] == pytest.approx(0.25 * is_wrong)


def test_half_precision_logits_are_summed_in_float32():
    logits, labels = random_case(50)
    criterion, half = SemanticLoss(WEIGHTS, lovasz_weight=1.0), logits.bfloat16()
    assert criterion(half, batch_of(*labels))["loss"] == criterion(half.float(), batch_of(*labels))["loss"]


@pytest.mark.parametrize(
    "arguments", [{"class_weights": [1, -1]}, {"class_weights": [0, 0]}, {"label_smoothing": 1}, {"lovasz_weight": -1}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        SemanticLoss(**arguments)
