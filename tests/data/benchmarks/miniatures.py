"""Tiny copies of the benchmarks in every layout, with the oddities and defects that the real downloads have."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from plyfile import PlyData, PlyElement

POINTS = 120  # per object: above the 100 that ScanNet's AP needs


@dataclass
class Scan:
    xyz: np.ndarray
    colour: np.ndarray
    objects: np.ndarray

    @classmethod
    def of(cls, name, count):
        """Blobs side by side, partly at negative coordinates, on a millimetre grid."""
        rng = np.random.default_rng(list(name.encode()))
        objects = np.repeat(np.arange(count), POINTS)
        centres = np.stack([objects % 3 - 1.0, objects // 3 - 0.5, 1 + 0.1 * objects], axis=1) * 0.4
        xyz = (centres + rng.uniform(-0.15, 0.15, centres.shape)).round(3)
        return cls(xyz, rng.integers(0, 256, xyz.shape).astype(np.uint8), objects)


def save_arrays(folder, **arrays):
    folder.mkdir(parents=True)
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)


S3DIS_ROOMS = [
    *("Area_1/WC_1", "Area_1/office_1", "Area_2/auditorium_1", "Area_3/hallway_2", "Area_4/office_1"),
    *("Area_5/hallway_6", "Area_5/office_19", "Area_5/office_36", "Area_6/copyRoom_1", "Area_6/hallway_2"),
]
# In sorted order, in which chair_10 precedes chair_2.
S3DIS_OBJECTS = {"ceiling_1": 0, "chair_10": 8, "chair_2": 8, "stairs_1": 12, "table_1": 7, "wall_3": 2}
# File: (what line 3 should hold, what it holds).
S3DIS_DEFECTS = {
    "Area_5/hallway_6/Annotations/ceiling_1.txt": (b"185 187", b"185\x00187"),
    "Area_5/office_19/Annotations/ceiling_1.txt": (b"103.000000", b"103.0\x100000"),
    "Area_3/hallway_2/hallway_2.txt": (b"-9.160", b"-9.1\x160"),
    "Area_2/auditorium_1/auditorium_1.txt": (b"167.000000", b"167.\x1000000"),
    "Area_1/WC_1/WC_1.txt": (b"56.000000", b"56.00\x10000"),
    "Area_6/hallway_2/hallway_2.txt": (b"211.000000", b"2\x111.000000"),
}
_THIRD_COLOUR = {"hallway_6": (185, 187, 182), "office_19": (103, 56, 211)}


def s3dis_room(name):
    """The room and the class of each point."""
    scan, room = Scan.of(name, len(S3DIS_OBJECTS)), name.split("/")[1]
    scan.colour[2] = _THIRD_COLOUR.get(room, (167, 56, 211))
    if name == "Area_3/hallway_2":
        scan.xyz[2, 0] = -9.16
    return scan, np.array(list(S3DIS_OBJECTS.values()))[scan.objects]


def write_s3dis_raw(root):
    for name in S3DIS_ROOMS:
        (scan, _), (area, room) = s3dis_room(name), name.split("/")
        (root / name / "Annotations").mkdir(parents=True)
        table = np.hstack([scan.xyz, scan.colour])
        style = ["%.3f"] * 3 + ["%d" if room in ("hallway_6", "office_1") else "%.6f"] * 3
        for number, stem in enumerate(S3DIS_OBJECTS):
            np.savetxt(root / name / "Annotations" / f"{stem}.txt", table[scan.objects == number], style)
        np.savetxt(root / name / f"{room.replace('copyRoom', 'copy_Room')}.txt", table[:-7], style)
        (root / area / f"{area}_alignmentAngle.txt").write_text(f"## angles\n## room, degrees\n{room} 270\n")
        for folder in (root, root / area, root / name, root / name / "Annotations"):
            (folder / ".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
    for file, (meant, found) in S3DIS_DEFECTS.items():
        lines = (root / file).read_bytes().splitlines(keepends=True)
        assert meant in lines[2]
        lines[2] = lines[2].replace(meant, found)
        (root / file).write_bytes(b"".join(lines))
    annotations = root / "Area_5/office_36/Annotations"
    (annotations / "wall_3 (1).txt").write_bytes((annotations / "wall_3.txt").read_bytes())
    return root


def write_s3dis_arrays(root):
    root.mkdir(parents=True, exist_ok=True)
    for name in S3DIS_ROOMS:
        scan, labels = s3dis_room(name)
        np.save(root / name.replace("/", "_"), np.column_stack([scan.xyz - scan.xyz.min(0), scan.colour, labels]))
    return root


def write_s3dis_pointcept(root):
    for name in S3DIS_ROOMS:
        scan, labels = s3dis_room(name)
        segment, instance = labels.astype(np.int16)[:, None], scan.objects.astype(np.int16)[:, None]
        save_arrays(root / name, coord=np.float32(scan.xyz), color=scan.colour, segment=segment, instance=instance)
    return root


SCANNET_SPLITS = {
    "train": ["scene0000_00", "scene0270_00", "scene0384_00"],
    "val": ["scene0011_00", "scene0217_00"],
    "test": ["scene0707_00"],
}
# Words: (id, nyu40 id, index among 20, index among 200). The last object of a scan is in no group.
SCANNET_OBJECTS = {
    "wall": (1, 1, 0, 0),
    "floor": (3, 2, 1, 2),
    "office chair": (10, 5, 4, 9),
    "couch": (6, 6, 5, 5),
    "ceiling": (41, 22, -1, 35),
    "trash can": (56, 39, 19, 48),
    "not in the table": (0, 0, -1, -1),
    None: (0, 0, -1, -1),
}
LABEL_ROWS = [
    ("id", "raw_category", "category", "count", "nyu40id", "eigen13id", "nyuClass", "nyu40class"),
    (1, "wall", "wall", 8277, 1, 12, "wall", "wall"),
    (2, "chair", "chair", 4646, 5, 4, "chair", "chair"),
    (3, "floor", "floor", 1553, 2, 5, "floor", "floor"),
    (4, "table", "table", 1170, 7, 10, "table", "table"),
    (6, "couch", "couch", 502, 6, 9, "sofa", "sofa"),
    (6, "sofa", "settee", 1, 6, 9, "sofa", "sofa"),
    (10, "office chair", "office chair", 596, 5, 4, "chair", "chair"),
    (41, "ceiling", "ceiling", 806, 22, 3, "ceiling", "ceiling"),
    (56, "trash can", "trash can", 1090, 39, 6, "", "otherfurniture"),
    (27, "refrigerator", "refrigerator", 154, 24, 6, "refridgerator", "refridgerator"),
    (2, "couch", "chair", 1, 5, "", "", ""),  # a later match, which must lose
    (1357, '"odd', "odd", 1, "", "", "", ""),
]
ALIGNMENT = np.array([[0.0, -1, 0, 2], [1, 0, 0, -1], [0, 0, 1, 0.5], [0, 0, 0, 1]])
_WRONG_MESH_LABELS = {"scene0270_00": 50, "scene0384_00": 149}


def scannet_scan(name):
    """The scan, and each vertex's row of SCANNET_OBJECTS [N, 4]. Vertices of different objects are mixed."""
    scan = Scan.of(name, len(SCANNET_OBJECTS))
    order = np.random.default_rng(0).permutation(len(scan.xyz))
    scan = Scan(scan.xyz[order].astype(np.float32), scan.colour[order], scan.objects[order])
    return scan, np.array(list(SCANNET_OBJECTS.values()))[scan.objects]


def _write_mesh(path, xyz, colour, label=None):
    columns = {**dict(zip("xyz", xyz.T, strict=True)), **dict(zip(("red", "green", "blue"), colour.T, strict=True))}
    columns["alpha"] = np.full(len(xyz), 255, np.uint8)
    columns |= {} if label is None else {"label": label.astype(np.uint16)}
    vertices = np.rec.fromarrays(list(columns.values()), names=list(columns))
    faces = np.array([([0, 1, 2],), ([2, 1, 3],)], dtype=[("vertex_indices", "i4", (3,))])
    PlyData([PlyElement.describe(vertices, "vertex"), PlyElement.describe(faces, "face")]).write(str(path))


def _write_annotations(stem, scan, ids):
    name, segments = stem.name, 7 + 70 * scan.objects + 35 * (np.arange(len(scan.xyz)) % 2)
    groups = [
        {"segments": [7 + 70 * n, 42 + 70 * n], "label": words} for n, words in enumerate(SCANNET_OBJECTS) if words
    ]
    groups = [{"id": n, "objectId": n, **group} for n, group in enumerate(groups * (1 + (name == "scene0217_00")))]
    files = {
        "_vh_clean_2.0.010000.segs.json": json.dumps({"params": {}, "sceneId": name, "segIndices": segments.tolist()}),
        ".aggregation.json": json.dumps({"sceneId": name, "appId": "", "segGroups": groups, "segmentsFile": ""}),
        "_vh_clean.aggregation.json": json.dumps({"segGroups": []}),
        "_vh_clean.segs.json": json.dumps({"segIndices": [0]}),
    }
    if name != "scene0011_00":
        files[".txt"] = f"axisAlignment = {' '.join(map(str, ALIGNMENT.flat))} \ncolorHeight = 968\n"
    for suffix, text in files.items():
        stem.with_name(name + suffix).write_text(text)
    label = np.where(ids[:, 1] == 0, _WRONG_MESH_LABELS.get(name, 0), ids[:, 1])
    _write_mesh(stem.with_name(f"{name}_vh_clean_2.labels.ply"), scan.xyz, np.zeros_like(scan.colour), label)


def write_scannet_raw(root):
    for split, names in SCANNET_SPLITS.items():
        for name in names:
            (scan, ids), folder = scannet_scan(name), root / ("scans_test" if split == "test" else "scans") / name
            folder.mkdir(parents=True)
            _write_mesh(folder / f"{name}_vh_clean_2.ply", scan.xyz, scan.colour)
            if split != "test":
                _write_annotations(folder / name, scan, ids)
        (root / f"scannetv2_{split}.txt").write_text("\n".join(names) + "\n")
    table = "".join("\t".join(map(str, row)) + "\r\n" for row in LABEL_ROWS)
    (root / "scannetv2-labels.combined.tsv").write_bytes(table.encode())
    return root


def write_scannet_pth(root):
    for split, names in SCANNET_SPLITS.items():
        (root / split).mkdir(parents=True)
        for name in names:
            scan, ids = scannet_scan(name)
            dtype = np.float64 if split == "val" else np.float32
            xyz, colour = scan.xyz.astype(dtype), scan.colour.astype(dtype) / 127.5 - 1
            labels = np.where(ids[:, 2] < 0, -100.0, ids[:, 2])
            instances = np.where((scan.objects < 2) | (scan.objects == 7), -100.0, scan.objects - 2)
            arrays = (xyz - xyz.mean(0), colour, labels, instances)
            torch.save(arrays[:2] if split == "test" else arrays, root / split / f"{name}_inst_nostuff.pth")
    return root


def write_scannet_pointcept(root):
    for split, names in SCANNET_SPLITS.items():
        for name in names:
            scan, ids = scannet_scan(name)
            arrays = {"coord": scan.xyz, "color": scan.colour, "normal": np.zeros_like(scan.xyz)}
            if split != "test":
                instance = np.where(scan.objects == 7, -1, scan.objects)
                arrays |= {"segment20": ids[:, 2], "segment200": ids[:, 3], "instance": instance}
            save_arrays(root / split / name, **arrays)
    return root


S3DIS_LAYOUTS = {"raw": write_s3dis_raw, "arrays": write_s3dis_arrays, "pointcept": write_s3dis_pointcept}
SCANNET_LAYOUTS = {"raw": write_scannet_raw, "pth": write_scannet_pth, "pointcept": write_scannet_pointcept}
