import numpy as np
import pytest

from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from tests.data.benchmarks.miniatures import S3DIS_DEFECTS, S3DIS_LAYOUTS, S3DIS_ROOMS, s3dis_room


def scenes(root, split, **options):
    return open_dataset({"kind": "s3dis", **options}, root).scenes(split)


@pytest.fixture
def raw(tmp_path):
    return S3DIS_LAYOUTS["raw"](tmp_path)


@pytest.mark.parametrize("layout", S3DIS_LAYOUTS)
def test_every_layout_gives_the_rooms_as_they_were_meant(tmp_path, layout):
    root = S3DIS_LAYOUTS[layout](tmp_path)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    rooms = scenes(root, "train") + scenes(root, "test")
    assert sorted(room.name for room in rooms) == S3DIS_ROOMS
    for room in rooms:
        cloud, (scan, labels) = room.load(), s3dis_room(room.name)
        np.testing.assert_allclose(cloud.xyz, scan.xyz - scan.xyz.min(0) * (layout == "arrays"), atol=1e-6)
        np.testing.assert_array_equal(cloud.colour(), scan.colour / np.float32(255))
        np.testing.assert_array_equal(cloud.fields["label"], labels)
        np.testing.assert_array_equal(cloud.fields.get("instance"), None if layout == "arrays" else scan.objects)
    assert before == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_the_classes_are_in_the_standard_order():
    classes = open_dataset({"kind": "s3dis"}, None).classes
    assert classes.names[7:11] == ("table", "chair", "sofa", "bookcase")
    assert classes.things == classes.output_codes == tuple(range(13)) and classes.ignore == ()


@pytest.mark.parametrize(("meant", "found"), S3DIS_DEFECTS.values())
def test_each_known_bad_byte_is_repaired(raw, meant, found):
    line = b" ".join([b"1"] * 6)
    line = meant + line[1:] if meant.startswith(b"-") else line[: -len(meant.split()) * 2 + 1] + meant
    (raw / "Area_5/hallway_6/Annotations/ceiling_1.txt").write_bytes(line.replace(meant, found) + b"\r\n\r\n")
    cloud = scenes(raw, "val")[0].load()
    assert [*cloud.xyz[0], *(cloud.fields[name][0] for name in "rgb")] == [float(value) for value in line.split()]


@pytest.mark.parametrize(
    "damage",
    [b"1 2 3 185187 9", b"1 2 3 4 5 6 7", b"1 2 x 4 5 6", b"1 2 3 4 5 256", b"1 nan 3 4 5 6", b"\x00" * 64, b"\xe9"],
)
@pytest.mark.parametrize("line", [1, 58, 120])
def test_other_damage_is_reported_by_file_and_line(raw, damage, line):
    path = raw / "Area_5/office_36/Annotations/table_1.txt"
    lines = path.read_bytes().splitlines()
    lines[line - 1] = damage
    path.write_bytes(b"\n".join(lines))
    with pytest.raises(InputError, match=rf"table_1\.txt, line {line}:"):
        scenes(raw, "val")[2].load()


def test_six_folds_hold_out_each_room_once(raw):
    held_out = []
    for area in range(1, 7):
        train, val, test = ([room.name for room in scenes(raw, s, test_area=area)] for s in ("train", "val", "test"))
        assert val == test and sorted(train + test) == S3DIS_ROOMS
        held_out += test
    assert held_out == S3DIS_ROOMS


def test_a_missing_room_warns_and_a_full_area_does_not(tmp_path, caplog):
    for number in range(68):
        np.save(tmp_path / f"Area_5_hallway_{number}.npy", np.zeros((1, 7)))
    assert len(scenes(tmp_path, "test")) == 68 and not caplog.text
    (tmp_path / "Area_5_hallway_6.npy").unlink()
    assert len(scenes(tmp_path, "test")) == 67 and "Area 5 has 67 rooms instead of 68" in caplog.text
    with pytest.raises(InputError, match="no room of Area 1 or 2"):
        scenes(tmp_path, "train")


def test_the_root_may_be_the_folder_that_was_unpacked_into(tmp_path):
    S3DIS_LAYOUTS["raw"](tmp_path / "Stanford3dDataset_v1.2_Aligned_Version")
    assert len(scenes(tmp_path, "test")) == 3


def test_mistakes_are_named(raw):
    for call, message in [
        (lambda: scenes(None, "train"), "data.root=FOLDER"),
        (lambda: scenes(raw / "Area_1/WC_1", "train"), "does not look like S3DIS"),
        (lambda: scenes(raw, "trian"), "no split 'trian'"),
        (lambda: scenes(raw, "train", test_area=7), "test_area"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    (raw / "Area_5/hallway_6/Annotations/piano_1.txt").touch()
    with pytest.raises(InputError, match="'piano' is not a class"):
        scenes(raw, "val")[0].load()
    (raw / "Area_5/office_99").mkdir()
    with pytest.raises(InputError, match="office_99 has neither"):
        scenes(raw, "val")


@pytest.mark.parametrize("content", [np.zeros((4, 6)), np.array([{}]), np.full((4, 7), 300.0), b"", b"\x93NUMPY\x01"])
def test_a_bad_array_file_is_named(tmp_path, content):
    path = tmp_path / "Area_5_office_1.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=r"Area_5_office_1\.npy"):
        scenes(tmp_path, "test")[0].load()
