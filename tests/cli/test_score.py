"""`stratformer score`."""

import json

import laspy
import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.data.demo import DemoDataset
from stratformer.io import PointCloud, write_cloud
from tests.inference.scans import rooms_checkpoint, survey, survey_checkpoint


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Scores in a new working folder, and returns the content of metrics.json or the message of the refusal."""
    monkeypatch.chdir(tmp_path)
    survey_checkpoint().save("survey.ckpt")

    def run(*arguments, classes=("--checkpoint", "survey.ckpt")):
        output = tmp_path / f"scores{len(list(tmp_path.glob('scores*')))}"
        status = main(["score", *arguments, *classes, "-o", str(output)])
        assert status == 0 or (status == 2 and not output.exists())
        return capsys.readouterr().err if status else json.loads((output / "metrics.json").read_text())

    return run


def answers(path, las, rows=slice(None), xyz=None, codes=None):
    xyz, codes = las.xyz if xyz is None else xyz, np.array(las.classification) if codes is None else codes
    write_cloud(path, PointCloud(xyz[rows], {"pred_label": codes[rows].astype(np.int32)}))


def test_scoring_predicted_files_reproduces_evaluate(run, tmp_path):
    DemoDataset(train_rooms=1, held_out_rooms=2, density=60).write("rooms")
    rooms_checkpoint().save("rooms.ckpt")
    assert main(["evaluate", "checkpoint=rooms.ckpt", "data.root=rooms", "tiling.max_points=300", "run_dir=val"]) == 0
    assert main(["predict", "rooms.ckpt", "rooms/val", "-o", "out", "--tile-points", "300"]) == 0
    both = run("out", classes=["--checkpoint", "rooms.ckpt"]), json.loads((tmp_path / "val/metrics.json").read_text())
    for key in ("miou", "macc", "oa", "iou", "pq", "object_f1"):
        ours, theirs = ([part[key] for part in (metrics, *metrics["scenes"].values())] for metrics in both)
        assert ours == theirs


def test_scoring_against_other_files(run, tmp_path):
    (tmp_path / "truth").mkdir()
    for name in ("truth/a.laz", "truth/b.laz", "a.las"):
        survey(10 if name == "a.las" else 600).write(name)
    field = ["--field", "classification"]
    metrics = run("truth", "--truth", "truth", *field, classes=["--experiment", "lidar"])
    assert (metrics["miou"], metrics["protocol"], metrics["checkpoint"]) == (1, "files", None)
    assert "against itself" in run("truth", *field)
    assert "'b' has no prediction" in run("a.las", "--truth", "truth", *field)
    assert "10 rows" in run("a.las", "--truth", "truth/a.laz", *field)


@pytest.mark.parametrize("form", ["exact", "float32", "finer", "coarser"])
def test_resorted_rows_are_matched_by_their_coordinates(run, form):
    truth, rng = survey(origin=(1000, 2000, 0)), np.random.default_rng(0)
    truth.X[:200], truth.Y[:200], truth.Z[:200] = truth.X[200:400], truth.Y[200:400], truth.Z[200:400]
    truth.write("truth.laz")
    xyz = {
        "exact": truth.xyz,
        "float32": truth.xyz.astype(np.float32),
        "finer": truth.xyz + rng.uniform(-0.005, 0.005, truth.xyz.shape),
        "coarser": (truth.xyz * 20).round() / 20,
    }[form]
    answers("sorted.npz", truth, rng.permutation(len(xyz)), xyz)
    assert run("sorted.npz", "--truth", "truth.laz")["oa"] == 1


@pytest.mark.parametrize("change", ["another scan", "moved", "one point twice"])
def test_other_points_are_refused(run, change):
    (truth := survey()).write("truth.laz")
    xyz = {"another scan": survey(seed=1).xyz, "moved": np.add(truth.xyz, 0.1), "one point twice": truth.xyz.copy()}
    xyz["one point twice"][0] = truth.xyz[1]
    answers("other.npz", truth, xyz=xyz[change])
    assert "same points" in run("other.npz", "--truth", "truth.laz")


def test_codes_of_no_class_are_named(run, capsys):
    (truth := survey()).write("truth.laz")
    codes = np.array(truth.classification, int)
    codes[:10], codes[10:13], codes[13:15] = 64, 9, -1
    answers("some.npz", truth, codes=codes)
    metrics = run("some.npz", "--truth", "truth.laz")
    for text in (capsys.readouterr().out, metrics["details"]["note"]):
        assert "no class: 64 (10 points), 9 (3 points)." in text
    assert metrics["oa"] == 1 - 15 / len(codes)
    answers("none.npz", truth, codes=codes * 0 + 70)
    assert "70 (1,500 points)" in run("none.npz", "--truth", "truth.laz")


@pytest.mark.parametrize("options", [[], ["--only-unclassified"]])
def test_a_classification_that_predict_wrote_is_no_truth(run, tmp_path, options):
    scan = survey()
    scan.classification[::2] = 1 if options else 2
    scan.write("scan.laz")
    assert main(["predict", "survey.ckpt", "scan.laz", "-o", "out/scan.laz", "--classification", *options]) == 0
    laspy.read("out/scan.laz").write("moved.las")
    for arguments in (["out"], ["moved.las"], ["out", "--truth", "moved.las"]):
        assert "--truth" in run(*arguments)
    assert run("out", "--checked")["details"]["note"] is None


def test_a_corrected_classification_is_scored_with_a_note(run):
    (truth := survey()).write("scan.laz")
    assert main(["predict", "survey.ckpt", "scan.laz", "-o", "out.laz", "--classification"]) == 0
    corrected = laspy.read("out.laz")
    corrected.classification = truth.classification
    corrected.write("corrected.laz")
    metrics = run("corrected.laz")
    assert metrics["oa"] == run("out.laz", "--truth", "scan.laz")["oa"] and "corrected" in metrics["details"]["note"]


def test_a_file_that_is_merely_right_is_not_accused(run, capsys):
    right = survey()
    right.add_extra_dim(laspy.ExtraBytesParams("pred_label", np.int32))
    right.pred_label = right.classification
    right.write("right.laz")
    metrics = run("right.laz")
    assert (metrics["oa"], metrics["details"]["note"], capsys.readouterr().err) == (1, None, "")


def test_no_data_ids_are_no_objects(run):
    rooms_checkpoint().save("rooms.ckpt")
    scan, nothing = survey(500), 2**31 - 1
    for name in ("label", "pred_label", "instance", "pred_instance"):
        scan.add_extra_dim(laspy.ExtraBytesParams(name, np.int32, no_data=[nothing]))
    scan.label = scan.pred_label = np.repeat([2, 2, 2, 2, nothing], 100)
    scan.instance = np.repeat([5, 6, nothing, nothing, nothing], 100)
    scan.pred_instance = np.repeat([0, 1, 2, nothing, nothing], 100)
    scan.write("trees.laz")
    metrics = run("trees.laz", classes=["--checkpoint", "rooms.ckpt"])
    assert (metrics["oa"], metrics["pq"], metrics["object_f1"]) == (1, 1, 4 / 5)
    assert np.sum(metrics["details"]["confusion"]) == 400


def test_existing_results_are_kept_unless_asked(run, tmp_path, capsys):
    (truth := survey()).write("truth.laz")
    answers("right.npz", truth)
    (tmp_path / "report.html").write_text("mine")
    command = ["score", "right.npz", "--truth", "truth.laz", "--checkpoint", "survey.ckpt", "-o", "."]
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "mine" and not (tmp_path / "metrics.json").exists()
    assert main([*command, "--overwrite"]) == 0 and (tmp_path / "report.html").read_text("utf-8") != "mine"


def test_the_report_says_why_a_scene_is_bad_and_shows_it(run, tmp_path):
    rooms_checkpoint().save("rooms.ckpt")
    label, instance = np.repeat([0, 2, 2, 4], 100), np.repeat([-1, 0, 1, 2], 100)
    wrong = {"pred_label": np.repeat([0, 2, 2, 0], 100), "pred_instance": np.repeat([-1, 0, 0, -1], 100)}
    write_cloud("<b>.ply", PointCloud(survey(400).xyz, {"label": label, "instance": instance, **wrong}))
    view = run("<b>.ply", classes=["--checkpoint", "rooms.ckpt"])["details"]["scenes"]["<b>"]["view"]
    page = (tmp_path / "scores0" / "report.html").read_text("utf-8")
    assert "Never predicted, although in the truth: ball." in page
    assert f'<a href="{view}">&lt;b&gt;</a>' in page
    assert "1 missed, 2 merged into 1; ball taken for floor (100 points)" in page
    assert '"first":"Object errors"' in (tmp_path / "scores0" / view).read_text("utf-8")


def test_the_shared_cases(run, shared):
    resorted = shared / "cases" / "resorted"
    metrics = run(str(resorted / "predicted"), "--truth", str(resorted / "truth"), classes=["--experiment", "lidar"])
    assert metrics["miou"] == 1
