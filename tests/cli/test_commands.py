import json

import pytest

from voxboost.cli import main


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["self_test"] == "passed"
    assert all(told[tool].endswith((", recognised", "not installed")) for tool in ("nnunet", "monai"))


def test_info_reports_a_failed_self_test(monkeypatch, capsys):
    monkeypatch.setattr("voxboost.cpu.self_test.failure", lambda: "no executable memory")
    assert main(["info"]) == 1
    assert "failed: no executable memory" in capsys.readouterr().out


def test_bench_compares_and_reports(tmp_path, capsys):
    path = tmp_path / "résultats 1.json"
    arguments = ["pooling", "pooling-backward", "--match", "16×3×16³, kernel 2, stride 2", "--peer", "stock"]
    assert main(["bench", *arguments, "--rounds", "2", "--json", str(path)]) == 0
    assert "16×3×16³" in capsys.readouterr().out
    for suite in json.loads(path.read_text())["suites"].values():
        stock, ours = suite["workloads"][0]["peers"].values()
        assert ours["difference"] == 0 and len(ours["rounds"]) == 2
        assert stock["relative_time"] == pytest.approx(stock["seconds"] / ours["seconds"])
        assert suite["targets"] == []  # one of their peers was left out
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["convolutions"], "no suite 'convolutions'"),
        (["norm", "--match", "layer"], "'layer'"),
        (["meshnet"], "needs --data"),
        (["--json", "missing/out.json"], "cannot write"),
        (["--device", "tpu"], "cannot use the device tpu"),
    ],
)
def test_bench_names_bad_input(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_explain_refuses_one_file_for_two_reports(tmp_path, capsys):
    path = str(tmp_path / "report")
    assert main(["explain", "torch.nn:ReLU", "--shape", "1", "--json", path, "--html", path]) == 1
    assert "would both be written" in capsys.readouterr().err
