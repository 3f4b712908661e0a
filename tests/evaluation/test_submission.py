"""Submission files, read back as ScanNet's scripts read them."""

import json
import zipfile

import numpy as np
import pytest
import torch
from scipy import sparse

from stratformer.cli.main import main
from stratformer.data.classes import ClassMap
from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.submission import write_kitti_submission, write_scannet_submission, zip_kitti_submission
from stratformer.inference.tiles.voting import Segmentation
from stratformer.metrics import InstanceAP, SemanticConfusion
from stratformer.training.config.command import compose
from stratformer.training.run.build import build_checkpoint
from tests.data.benchmarks.miniatures import SCANNET_LAYOUTS, SCANNET_SPLITS, scannet_scan

CLASSES = open_dataset({"kind": "scannet"}, None).classes
INDEX_OF_ID = {code: index for index, code in enumerate(CLASSES.output_codes)}


def truth(name):
    scan, ids = scannet_scan(name)
    return ids[:, 2], np.where(ids[:, 2] >= 2, scan.objects, -1)


def read_back(folder):
    confusion, average_precision = SemanticConfusion(20), InstanceAP(20)
    for name in SCANNET_SPLITS["val"]:
        labels, instances = truth(name)
        codes = (folder / "semantic" / f"{name}.txt").read_text().splitlines()
        confusion.update(np.array([INDEX_OF_ID.get(int(code), -1) for code in codes]), labels)
        lines = [line.split(" ") for line in (folder / "instance" / f"{name}.txt").read_text().splitlines()]
        paths, ids, scores = zip(*lines, strict=True)
        assert len(set(paths)) == len(paths) and all(path.startswith("pred_mask/") for path in paths)
        masks = np.array([np.loadtxt(folder / "instance" / path, dtype=int) != 0 for path in paths])
        classes = np.array([INDEX_OF_ID[int(code)] for code in ids])
        assert classes.min() >= 2
        average_precision.update(masks, classes, np.array(scores, dtype=float), labels, instances)
    values = confusion.compute() | average_precision.compute()
    return {key: float(values[key]) for key in ("miou", "macc", "oa", "ap", "ap50", "ap25")}


def noisy_truth(name, rng):
    """Masks of every quality, one of them under two classes, with scores that differ only in their last digits."""
    labels, instances = truth(name)
    objects = np.repeat(np.unique(instances)[1:], 3)
    masks = (instances == objects[:, None]) ^ (rng.random((len(objects), len(labels))) < 0.1 * rng.random((9, 1)))
    classes = np.array([labels[instances == number][0] for number in objects])
    masks, classes = np.vstack([masks, masks[:1]]), np.append(classes, 7)
    scores = (0.5 + 1e-7 * rng.permutation(len(masks))).astype(np.float32)
    guesses = np.where(rng.random(len(labels)) < 0.3, rng.integers(-1, 20, len(labels)), labels)
    return Segmentation(guesses, np.ones(len(labels)), instances, sparse.csr_array(masks), classes, scores)


def test_files_read_back_give_the_scores_of_the_predictions(tmp_path):
    evaluation, rng = Evaluation(CLASSES, with_instances=True), np.random.default_rng(0)
    for name in SCANNET_SPLITS["val"]:
        result = noisy_truth(name, rng)
        evaluation.add_scene(name, result, *truth(name))
        write_scannet_submission(tmp_path, name, result, CLASSES)
    found = read_back(tmp_path)
    assert found == {key: evaluation.scores()[key] for key in found}
    assert 0 < found["miou"] < 1 and 0 < found["ap"] < 1


def test_evaluate_writes_files_that_reproduce_its_metrics(tmp_path):
    narrow = ["model.backbone.channels=[16,16]", "model.backbone.depths=[1,1]", "model.backbone.heads=[1,1]"]
    config = compose("train", ["experiment=scannet_decoder", "instances.max_masks=12", *narrow])
    torch.manual_seed(0)
    build_checkpoint(config).save(tmp_path / "model.ckpt")
    root = SCANNET_LAYOUTS["raw"](tmp_path / "data")
    for split in ("val", "test"):
        settings = [f"data.root={root}", f"split={split}", f"run_dir={tmp_path / split}", "submission=true"]
        assert main(["evaluate", f"checkpoint={tmp_path / 'model.ckpt'}", *settings]) == 0
    found, scores = read_back(tmp_path / "val/submission"), json.loads((tmp_path / "val/metrics.json").read_text())
    assert found == {key: scores[key] for key in found}
    assert json.loads((tmp_path / "test/metrics.json").read_text())["miou"] is None
    assert len(np.loadtxt(tmp_path / "test/submission/semantic/scene0707_00.txt")) == 960
    assert (tmp_path / "test/submission/instance/scene0707_00.txt").is_file()


def test_a_scan_without_objects_gets_an_empty_list_and_loses_older_masks(tmp_path):
    result = noisy_truth("scene0011_00", np.random.default_rng(0))
    write_scannet_submission(tmp_path, "scene0011_00", result, CLASSES)
    nothing = result.masks[:0], result.mask_classes[:0], result.mask_scores[:0]
    write_scannet_submission(
        tmp_path, "scene0011_00", Segmentation(result.labels, result.scores, None, *nothing), CLASSES
    )
    assert [(path.name, path.read_text()) for path in (tmp_path / "instance").rglob("*.txt")] == [
        ("scene0011_00.txt", "")
    ]


def test_a_semantic_model_writes_ids_only(tmp_path):
    result = Segmentation(np.array([0, 12, 19, -1]), np.ones(4))
    write_scannet_submission(tmp_path, "scene0707_00", result, CLASSES)
    assert (tmp_path / "semantic/scene0707_00.txt").read_text() == "1\n14\n39\n0\n"
    assert not (tmp_path / "instance").exists()
    with pytest.raises(InputError, match="no spaces"):
        write_scannet_submission(tmp_path, "my room", result, CLASSES)


def test_semantickitti_gets_raw_ids_below_instances_and_a_zip_with_its_folders(tmp_path):
    classes = ClassMap.from_dict({"classes": [{"name": "car", "codes": [10, 252]}, {"name": "road", "codes": 40}]})
    result = Segmentation(np.array([0, 0, 1, -1]), np.ones(4), np.array([0, 2, -1, -1]))
    write_kitti_submission(tmp_path / "submission", "08/000123", result, classes)
    zip_kitti_submission(tmp_path / "submission", ["08/000123"])
    with zipfile.ZipFile(tmp_path / "submission.zip") as upload:
        *folders, file = upload.namelist()
        assert folders == ["sequences/", "sequences/08/", "sequences/08/predictions/"]
        assert file == "sequences/08/predictions/000123.label"
        assert np.frombuffer(upload.read(file), "<u4").tolist() == [10 + 2**16, 10 + 3 * 2**16, 40, 0]
