import numpy as np
import pytest

from stratformer.errors import InputError
from stratformer.structures.cloud import PointCloud

RGB = np.array([[0, 128, 255], [200, 17, 3]], np.uint8)
PACKED = (RGB.astype(np.uint32) << np.array([16, 8, 0], np.uint32)).sum(axis=1, dtype=np.uint32)


def channels(values, names=("red", "green", "blue")):
    return dict(zip(names, values.T, strict=True))


@pytest.mark.parametrize(
    "fields",
    [
        channels(RGB),
        channels(RGB.astype(np.uint16)),
        channels(RGB.astype(np.uint16) * 256, "RGB"),
        channels(RGB.astype(np.uint16) * 257, ("diffuse_red", "diffuse_green", "diffuse_blue")),
        channels(RGB / np.float32(255)),
        channels(RGB.astype(float), ("scalar_Red", "scalar_Green", "scalar_Blue")),
        {"rgb": PACKED.view(np.float32)},
        {"rgb": (PACKED | 0xFF000000).view(np.float32)},
        {"rgba": PACKED | 0xFF000000},
        {"color": RGB},
    ],
)
def test_every_form_of_colour_gives_the_same_values(fields):
    np.testing.assert_array_equal(PointCloud(np.zeros((2, 3)), fields).colour(), RGB / np.float32(255))


def test_a_dark_selection_keeps_the_scale_of_the_whole():
    cloud = PointCloud(np.zeros((2, 3)), channels(np.array([[200] * 3, [60000] * 3], np.uint16)))
    assert cloud.select([0]).colour().max() == 0


def test_names_match_in_any_spelling_and_keep_their_own():
    cloud = PointCloud(np.zeros((1, 3)), {"scalar_Return_Number": [1]})
    cloud.fields["ReturnNumber"] = [2]
    assert list(cloud.fields) == ["scalar_Return_Number"]
    assert cloud.fields["return_number"] == [2]
    assert "return" not in cloud.fields


def test_mistakes_are_named():
    with pytest.raises(InputError, match=r"\[N, 3\]"):
        PointCloud(np.zeros((3, 2)))
    with pytest.raises(InputError, match="'label'"):
        PointCloud(np.zeros((3, 3)), {"label": [1]})
    with pytest.raises(InputError, match=r"no colour.*intensity"):
        PointCloud(np.zeros((1, 3)), {"intensity": [1]}).colour()
