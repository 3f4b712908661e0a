import json

import numpy as np
import pytest

from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from tests.data.benchmarks.miniatures import save_arrays


@pytest.fixture
def root(tmp_path):
    for name in ("train/a", "train/b", "extra/a"):
        segment, strength = np.int16([[0], [-1]]), np.float32([[0.25], [0.5]])
        save_arrays(tmp_path / name, coord=np.eye(2, 3, dtype=np.float32), segment=segment, strength=strength)
    save_arrays(tmp_path / "test/c", coord=np.eye(2, 3))
    (tmp_path / "val.json").write_text(json.dumps(["extra/a", "train/b"]))
    return tmp_path


def scenes(root, split, **options):
    return open_dataset({"kind": "pointcept", **options}, root).scenes(split)


def test_a_split_is_a_folder_a_list_or_several(root):
    assert [scene.name for scene in scenes(root, "train")] == ["a", "b"]
    assert [scene.name for scene in scenes(root, "val")] == ["extra/a", "train/b"]
    assert [scene.name for scene in scenes(root, "train", splits={"train": ["train", "extra"]})] == [
        "a",
        "b",
        "extra/a",
    ]


def test_fields_are_flattened_and_may_be_absent(root):
    fields = scenes(root, "train")[0].load().fields
    assert {name: values.tolist() for name, values in fields.items()} == {"label": [0, -1], "intensity": [0.25, 0.5]}
    (bare,) = scenes(root, "test")
    assert not bare.labelled and not bare.load().fields


@pytest.mark.parametrize(
    ("listing", "message"),
    [("[", "not valid JSON"), ("{}", "must list"), ("[]", "no scenes"), ('["gone"]', r"coord\.npy is missing")],
)
def test_a_bad_list_is_named(root, listing, message):
    (root / "val.json").write_text(listing)
    with pytest.raises(InputError, match=message):
        scenes(root, "val")[0].load()
