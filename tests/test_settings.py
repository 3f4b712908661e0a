import pickle
from dataclasses import replace

import numpy as np
import pytest

from stratformer.errors import InputError
from stratformer.settings import Count, Positive, checked, require, settings
from stratformer.slots import Slot, require_consent


@settings("crop")
class Crop:
    points: Count
    sides: tuple[Positive, ...] = (1.0,)

    def __post_init__(self):
        require(len(self.sides) < 3, "A crop has two sides at most.")


class Part:
    @checked
    def __init__(self, given: Count, width: Count = 2):
        self.size = given * width


SLOT = Slot("model.part", {"plain": f"{__name__}:Part"}, default="plain")


def test_settings_are_converted_and_survive_copies():
    crop = Crop(np.int64(3), [2, 4])
    assert (type(crop.points), crop.sides) == (int, (2.0, 4.0))
    assert pickle.loads(pickle.dumps(crop)) == replace(crop)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Crop(0), "crop.points=0 cannot be used: it must be greater than 0"),
        (lambda: Crop(points=True), "crop.points=True cannot be used"),
        (lambda: Crop(1, [1, float("nan")]), r"crop.sides\[1\]=nan"),
        (lambda: Crop(), "crop.points is not set"),
        (lambda: Crop(point=1), "no setting 'crop.point'. Did you mean 'crop.points'"),
        (lambda: Crop(1, [1, 1, 1]), "^A crop has two sides at most.$"),
        (lambda: Part(1, -1), "^width=-1"),
        (lambda: SLOT.build({"width": 1.5}, given=1), "model.part.width=1.5"),
        (lambda: SLOT.build({"with": 1}, given=1), "Did you mean 'model.part.width'"),
        (lambda: SLOT.build({"kind": "other"}), "model.part.kind=other is not one of plain"),
        (lambda: SLOT.build({"_target_": "nowhere.Part"}), "nowhere.Part cannot be imported"),
        (lambda: SLOT.build({}), "missing a required argument: 'given'"),
        (lambda: require_consent({"a": [{"_target_": "mine.Part"}]}, False), "mine.Part.*--allow-import"),
    ],
)
def test_a_mistake_is_named_as_it_is_typed(build, message):
    with pytest.raises(InputError, match=message) as caught:
        build()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_part_is_built_by_kind_or_by_class():
    assert SLOT.build({"width": 3}, given=2).size == 6
    assert SLOT.build({"kind": "plain", "_target_": "fractions.Fraction", "numerator": 3}) == 3
