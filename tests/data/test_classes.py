import numpy as np
import pytest

from stratformer.data import ClassMap
from stratformer.errors import InputError
from tests.data.helpers import CLASSES

MAP = ClassMap.from_dict({"classes": CLASSES, "ignore": [-100, 9]})


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_codes_become_indices_and_indices_output_codes(dtype):
    indices = MAP.encode(np.array([5, 2, 9, 4, -100], dtype=dtype), "scan")
    assert indices.tolist() == [1, 0, -1, 1, -1]
    assert MAP.decode(indices).tolist() == [5, 2, -1, 5, -1]


def test_bare_names_are_numbered_by_position():
    assert ClassMap.from_dict({"classes": ["floor", "wall"]}).codes == ((0,), (1,))


def test_description_survives_a_round_trip():
    assert ClassMap.from_dict(MAP.to_dict()) == MAP
    assert MAP.things == (1,)


@pytest.mark.parametrize("code", [3, 77, -1])
def test_unknown_code_is_named_with_its_file(code):
    with pytest.raises(InputError, match=rf"scan\.laz: label {code} is outside.*data\.ignore"):
        MAP.encode(np.array([2, code]), "scan.laz")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"classes": []}, "empty"),
        ({"classes": {"ground": 2}}, "must be a list"),
        ({"classes": ["a", "a"]}, "'a' is used twice"),
        ({"classes": ["a", {"name": "b", "codes": 0}]}, "Code 0 appears twice"),
        ({"classes": ["a"], "ignore": 0}, "Code 0 appears twice"),
        ({"classes": [{"name": "a", "code": 1}]}, r"classes\[0\]\.code.*Did you mean"),
        ({"classes": [{"name": "a", "codes": []}]}, "at least 1 item"),
        ({"classes": [{"name": "a", "codes": "1"}]}, "valid integer"),
        ({"classes": [{"name": "a", "codes": 1, "output": 2}]}, "not one of its codes"),
    ],
)
def test_bad_descriptions_are_explained(description, message):
    with pytest.raises(InputError, match=message):
        ClassMap.from_dict(description)
