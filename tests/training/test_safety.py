"""Nothing is lost, passed off or leaked under the default settings."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from lightning.pytorch import Callback

from stratformer.cli.main import main
from stratformer.data.demo import DemoDataset
from stratformer.data.setup import DataSetup
from tests.training.runs import SEMANTIC, TINY, Crash, Watch, load, metrics, same_weights, train, with_callback

HERE = "tests.training.test_safety"
BEYOND_CHANCE = "trainer.max_steps=80", "optimizer.lr=0.02"


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms") / "secret_client"
    DemoDataset(train_rooms=2, held_out_rooms=1, density=100).write(folder)
    for number, file in enumerate(sorted(folder.glob("*/*.*"))):
        file.rename(file.with_stem(f"secret_site_{number}"))
    return folder


@pytest.fixture(scope="module")
def parent(rooms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    assert train(folder, *SEMANTIC, f"data.root={rooms}", *BEYOND_CHANCE) == 0
    return folder


def test_a_run_that_starts_while_another_prepares_gets_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, prepare = ["train", *TINY, *SEMANTIC, "trainer.max_steps=1"], DataSetup.prepare

    def overtaken(*arguments):
        monkeypatch.setattr(DataSetup, "prepare", prepare)
        assert main([*command, "seed=1"]) == 0
        return prepare(*arguments)

    monkeypatch.setattr(DataSetup, "prepare", overtaken)
    assert main(command) == 0
    assert [load(run)["stratformer"]["run"]["seed"] for run in sorted(tmp_path.glob("runs/*"))] == [1, 0]


def test_folders_that_are_asked_for_in_the_same_moment_differ(tmp_path, monkeypatch):
    from stratformer.training.run.folder import default_folder

    monkeypatch.chdir(tmp_path)
    together = Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: (together.wait(), default_folder("demo", False))[1], range(8)))) == 8


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "run.json"])
def test_a_file_that_no_run_wrote_is_not_replaced(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert train(tmp_path) == 2
    assert name in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("run_dir", ["new", "."])
def test_a_new_run_under_slurm_ignores_an_hpc_checkpoint(parent, tmp_path, monkeypatch, run_dir):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    shutil.copy(parent / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    assert train(run_dir, *SEMANTIC, *with_callback("Watch")) == 0
    assert len(Watch.steps) == load(run_dir)["global_step"] == 3


class Replace(Callback):
    def __init__(self, source, target):
        self.on_train_start = lambda *_: shutil.copy(source, target)


def test_a_val_file_that_is_replaced_changes_no_score_and_bars_resuming(rooms, parent, tmp_path, capsys):
    root = shutil.copytree(rooms, tmp_path / "rooms")
    swap = with_callback(f"{HERE}.Replace", source=str(next(root.glob("test/*"))), target=str(next(root.glob("val/*"))))
    run = [*SEMANTIC, f"data.root={root}", *BEYOND_CHANCE]
    assert train(tmp_path / "run", *run, *swap) == 0
    assert metrics(tmp_path / "run")["scenes"] == metrics(parent)["scenes"]
    shutil.rmtree(root / "test")
    assert train(tmp_path / "run", *run, "resume=true") == 2
    assert "scans" in capsys.readouterr().err


def test_fine_tuning_that_makes_the_model_worse_keeps_the_start_as_best(rooms, parent, tmp_path, capsys):
    run = [*SEMANTIC, f"data.root={rooms}", f"init_from={parent}/checkpoints/best.ckpt", "optimizer.lr=30"]
    with pytest.raises(Crash):
        train(tmp_path, *run, *with_callback("CrashAt", step=1))
    assert train(tmp_path, *run, "resume=true") == 0
    assert load(tmp_path, "best")["global_step"] == 0 and same_weights(load(tmp_path, "best"), load(parent, "best"))
    assert metrics(tmp_path)["miou"] == metrics(parent)["miou"] and "did not improve" in capsys.readouterr().out
    assert load(tmp_path)["global_step"] == 3 and len(load(tmp_path)["stratformer"]["lineage"]) == 1


def test_a_scan_that_a_grandparent_trained_on_is_never_validated_as_held_out(rooms, parent, tmp_path, capsys):
    other = [*SEMANTIC, "trainer.max_steps=1", "data.dataset.density=90"]
    assert train(tmp_path / "child", *other, f"init_from={parent}/checkpoints/last.ckpt") == 0
    root = shutil.copytree(rooms, tmp_path / "rooms")
    seen = next(root.glob("train/*"))
    seen.rename(root / "val" / f"renamed{seen.suffix}")
    tuned = [*SEMANTIC, f"data.root={root}", f"init_from={tmp_path}/child/checkpoints/last.ckpt"]
    assert train(tmp_path / "grandchild", *tuned) == 2
    assert "renamed" in capsys.readouterr().err and not (tmp_path / "grandchild").exists()


def test_a_checkpoint_names_no_file_folder_or_wandb_account_and_wandb_gets_no_points(rooms, parent, tmp_path):
    files = {split: [str(file) for file in rooms.glob(f"{split}/*")] for split in ("train", "val")}
    (tmp_path / "secret_recipe.yaml").write_text(
        "defaults: [demo, _self_]\nlogger: {wandb: {entity: secret_team, project: secret_project}}\n"
        f"data: {{dataset: {{kind: folder, splits: {files}, train_rooms: null, held_out_rooms: null, density: null}}, "
        "instance_field: null, classes: [floor, wall, table, crate, ball]}"
    )
    run = [override for override in TINY if not override.startswith(("data.dataset", "logger"))]
    run += [f"experiment={tmp_path}/secret_recipe.yaml", *SEMANTIC, f"data.root={rooms}"]
    run += [f"init_from={parent}/checkpoints/best.ckpt", f"run_dir={tmp_path}/secret_run"]
    extra = with_callback("lightning.pytorch.callbacks.ModelCheckpoint", dirpath=f"{tmp_path}/secret_run/more")
    assert main(["train", *run, *extra]) == 0
    written = list(tmp_path.rglob("*.ckpt"))
    assert len(written) == 3
    for file in written:
        assert b"secret" not in file.read_bytes() and str(tmp_path.parent).encode() not in file.read_bytes()
    assert list(tmp_path.rglob("*.table.json")) and not list(tmp_path.rglob("*.pts.json"))


def test_a_slow_run_saves_by_the_clock(tmp_path, monkeypatch):
    now = time.monotonic
    monkeypatch.setattr("time.monotonic", lambda: now() + 200 * len(Watch.steps))  # a step takes 200 seconds
    with pytest.raises(Crash):
        train(tmp_path, *SEMANTIC, "trainer.max_steps=9", *with_callback("Watch"), *with_callback("CrashAt", step=5))
    assert load(tmp_path)["global_step"] == 4


@pytest.mark.parametrize(("queries", "said"), [(1, 1), (64, 0)])
def test_crops_with_more_objects_than_queries_are_named_once(tmp_path, capsys, queries, said):
    assert train(tmp_path, f"model.decoder.num_queries={queries}") == 0
    assert capsys.readouterr().err.count("model.decoder.num_queries") == said


def test_one_class_is_refused_for_a_semantic_model_and_trains_a_panoptic_one(tmp_path, capsys):
    one = ["data.classes=[{name:crate,codes:3,thing:true}]", "data.ignore=[0,1,2,4]"]
    assert train(tmp_path, *one, *SEMANTIC) == 2
    assert "one class" in capsys.readouterr().err
    assert train(tmp_path, *one) == 0
    assert metrics(tmp_path)["object_f1"] is not None


def test_a_strip_of_a_scan_that_the_parent_trained_on_is_never_validated_as_held_out(rooms, parent, tmp_path, capsys):
    run = [*SEMANTIC, f"data.root={rooms}", "data.dataset.val_strip=0.2", "trainer.max_steps=1"]
    run += ["data.dataset.kind=folder", "data.classes=[floor,wall,table,crate,ball]", "data.instance_field=null"]
    run += [f"data.dataset.{key}=null" for key in ("train_rooms", "held_out_rooms", "density")]
    assert train(tmp_path / "leak", *run, f"init_from={parent}/checkpoints/last.ckpt") == 2
    assert "no held-out one" in capsys.readouterr().err
    assert train(tmp_path / "both", *run, "data.dataset.splits={val:[val]}") == 2
    assert "both make a val split" in capsys.readouterr().err
    assert train(tmp_path / "strip", *run) == 0
    assert train(tmp_path / "same", *run, f"init_from={tmp_path}/strip/checkpoints/last.ckpt") == 0
