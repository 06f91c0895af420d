import json

import pytest
import torch

from narrowgauge.bench import timing
from narrowgauge.cli import main


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1
    assert capsys.readouterr().err.startswith("narrowgauge: bench needs an NVIDIA GPU")


@pytest.mark.parametrize("arguments", [["--shapes", "4096"], ["--shapes", "0x8"], ["--rows", "0"]])
def test_bad_sizes_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert repr(arguments[1]) in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [2.0, torch.nan])
def test_one_wrong_row_stops_the_race(wrong):
    result = torch.ones(100, 8).index_fill(0, torch.tensor([7]), wrong)
    with pytest.raises(ArithmeticError, match="rival is wrong"):
        timing.race({"rival": timing.Contender([lambda: result], torch.ones(100, 8), 0.5)})


@pytest.mark.cuda
def test_writes_what_it_prints(tmp_path, capsys):
    path = tmp_path / "results" / "linear.json"
    assert main(["bench", "--shapes", "208x1096", "--rows", "3", "--weights", "int8", "--output", str(path)]) == 0
    written = json.loads(path.read_text())
    assert written["setup"]["card"] == torch.cuda.get_device_name()
    (record,) = written["results"]
    assert (record["rows"], record["out"], record["in"], record["peer"]) == (3, 208, 1096, "cublas-dense")
    assert record["speedup"] == pytest.approx(record["peer_us"] / record["us"], abs=0.01)
    assert "int8 mean speedup" in capsys.readouterr().out


@pytest.mark.cuda
def test_attention_cases_are_chosen_by_pattern(tmp_path, capsys):
    path = tmp_path / "attention.json"
    assert main(["bench", "attention", "--cases", "1x40*", "merge-1", "--output", str(path)]) == 0
    timed, merged = json.loads(path.read_text())["results"]
    assert (timed["case"], merged["case"]) == ("1x4096", "merge-1")
    assert timed["peer_us"] == pytest.approx(min(timed["peers_us"].values()), abs=0.01)
    assert main(["bench", "attention", "--cases", "nothing"]) == 1
    assert "the cases are 1x1024" in capsys.readouterr().err


@pytest.mark.cuda
def test_splitting_is_timed_for_both_kinds_of_splits(tmp_path):
    path = tmp_path / "moe.json"
    assert main(["bench", "moe", "--cases", "split-4096*", "--output", str(path)]) == 0
    (record,) = json.loads(path.read_text())["results"]
    assert set(record["gpu_us_by_splits"]) == {"tensor", "list"} and 0.02e6 < record["error_ppm"] < 0.03e6
