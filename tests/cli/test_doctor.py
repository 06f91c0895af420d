import pytest
import torch

from narrowgauge.cli import doctor, main


@pytest.fixture(autouse=True)
def seen(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")


def test_names_the_path_and_checks_the_numbers(device, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert ("path: CPU" if device == "cpu" else "the mma.sync kernel") in report
    assert all(
        f"ok: {name}" in report
        for name in ("int4, 1 row", "input gradient", "FP8, grouped", "attention, int8 cache", "merge")
    )


def test_a_wrong_kernel_fails(monkeypatch, capsys):
    right = doctor.linear
    monkeypatch.setattr(doctor, "PRODUCTS", doctor.PRODUCTS[:1])
    monkeypatch.setattr(doctor, "linear", lambda *args, **options: right(*args, **options) * 1.1)
    assert main(["doctor"]) == 1
    assert "WRONG: int4, 1 row" in capsys.readouterr().out


def test_missing_build_tools_matter_only_on_a_gpu(device, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(doctor, "PRODUCTS", doctor.PRODUCTS[:1])
    monkeypatch.setattr(doctor.shutil, "which", lambda name: None)
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda name: tmp_path)
    assert main(["doctor"]) == int(device == "cuda")
    report = capsys.readouterr().out
    assert "a C compiler" in report and "Python's headers" in report
