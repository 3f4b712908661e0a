import numpy as np
import pytest

from stratformer.io import copy_cloud, read_cloud

pye57 = pytest.importorskip("pye57")
libe57 = pye57.libe57
XYZ = {"cartesianX": [1.0, 2.0], "cartesianY": [3.0, 4.0], "cartesianZ": [5.0, 6.0]}


def e57_file(path, *scans):
    """A scan has columns, and may have `limits` by field, a `shift` and a `photo`."""
    with pye57.E57(str(path), "w") as file:
        image = file.image_file

        def structure(**values):
            node = libe57.StructureNode(image)
            for name, value in values.items():
                node.set(name, libe57.FloatNode(image, value) if isinstance(value, int | float) else value)
            return node

        for scan in scans:
            columns = XYZ | {name: values for name, values in scan.items() if isinstance(values, list)}
            whole = {
                name: libe57.IntegerNode(image, 0, 0, 65535) for name in columns if isinstance(columns[name][0], int)
            }
            prototype = structure(**dict.fromkeys(columns, 0.0) | whole)
            points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
            node = structure(points=points, pose=structure(translation=structure(x=scan.get("shift", 0), y=0, z=0)))
            for group, (low, high) in scan.get("limits", {}).items():
                names = [name for name in columns if name.startswith(group)]
                ends = {f"{name}{end}": value for name in names for end, value in (("Minimum", low), ("Maximum", high))}
                node.set(f"{group}Limits", structure(**ends))
            file.data3d.append(node)
            arrays = {name: np.array(values, np.float64) for name, values in columns.items()}
            buffers = libe57.VectorSourceDestBuffer()
            for name, array in arrays.items():
                buffers.append(libe57.SourceDestBuffer(image, name, array, len(array), True, True))
            writer = points.writer(buffers)
            writer.write(len(array))
            writer.close()
            if scan.get("photo"):
                file.root["images2D"].append(structure())
    return path


def grey(level):
    return {name: [level] * 2 for name in ("colorRed", "colorGreen", "colorBlue")}


def test_each_scan_has_its_own_limits(tmp_path):
    first = {**grey(204), "intensity": [-1024.0, 1024.0], "limits": {"color": (0, 255), "intensity": (-2048, 2048)}}
    second = {**grey(52428), "intensity": [0.25, 0.75], "limits": {"color": (0, 65535), "intensity": (0, 1)}}
    cloud = read_cloud(e57_file(tmp_path / "a.e57", first, second))
    np.testing.assert_allclose(cloud.colour(), 0.8, atol=1e-6)
    assert cloud.fields["intensity"].tolist() == [0.25, 0.75] * 2
    assert cloud.fields["stored_intensity"].tolist() == [-1024, 1024, 0.25, 0.75]


def test_flagged_and_absent_values_are_missing_and_returns_count_from_one(tmp_path):
    flags = {"isColorInvalid": [0, 1], "isIntensityInvalid": [1, 0], "returnIndex": [0, 1], "returnCount": [2, 2]}
    scan = {**grey(204), **flags, "intensity": [7, 8], "limits": {"color": (0, 255)}}
    cloud = read_cloud(e57_file(tmp_path / "a.e57", scan, {}))
    assert np.isnan(cloud.fields["intensity"]).tolist() == [True, False, True, True]
    assert cloud.missing("colour").tolist() == [False, True, True, True]
    assert [cloud.fields[name].tolist() for name in ("return_number", "number_of_returns")] == [
        [1, 2, 1, 1],
        [2, 2, 1, 1],
    ]


def test_filler_is_found_behind_a_pose_and_one_line_names_the_photos(tmp_path):
    zeros = {name: [0.0, 0.0, 1.0] for name in XYZ}
    source = e57_file(tmp_path / "a.e57", {**zeros, "rowIndex": [0, 1, 2], "shift": 10, "photo": True})
    assert np.isnan(read_cloud(source).xyz[:, 0]).tolist() == [True, True, False]
    with pytest.warns(UserWarning, match=r"cannot hold.*: the photos \(1\), the scanner positions\.$") as caught:
        copy_cloud(source, tmp_path / "b.laz")
    assert len(caught) == 1
