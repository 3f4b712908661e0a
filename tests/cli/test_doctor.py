import json

import torch

from stratformer._build_record import BuildRecord
from stratformer.cli.main import main
from tests.ops.libraries import libraries_in


def doctor(capsys, *arguments):
    assert main(["doctor", *arguments]) == 0
    return capsys.readouterr().out


def test_every_backend_is_usable_or_has_a_reason(capsys):
    report = json.loads(doctor(capsys, "--json"))
    assert list(report["backends"]) == ["cpu", "triton", "scatter", "reference"]
    assert all(entry["usable"] or entry["reason"] for entry in report["backends"].values())
    assert report["backends"][report["auto"]["cpu"]["backend"]]["usable"]
    assert (report["versions"]["torch"], report["threads"]) == (torch.__version__, torch.get_num_threads())


def test_it_names_the_switch_that_cost_the_kernels(capsys, tmp_path):
    BuildRecord([], switched_off=True).write(tmp_path)
    with libraries_in(tmp_path):
        assert "not usable: switched off at build time by USE_CPU_KERNELS=0. Remedy:" in doctor(capsys)


def test_it_reports_mistyped_switches_instead_of_failing(capsys, monkeypatch):
    monkeypatch.setenv("STRATFORMER_BACKEND", "flash")
    monkeypatch.setenv("STRATFORMER_CPU_ISA", "neon")
    report = json.loads(doctor(capsys, "--json"))
    assert "STRATFORMER_BACKEND=flash is unknown" in report["auto"]["cpu"]["reason"]
    assert not report["backends"]["cpu"]["usable"]
