import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dyko.cli.main import build_cli
from dyko.cli.output import CommandOutput
from tests.bags import make_planted_bags


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    """Eight labeled feature files in the working directory."""
    monkeypatch.chdir(tmp_path)
    bags, labels = make_planted_bags()[:2]
    (tmp_path / "bags").mkdir()
    for index, bag in enumerate(bags):
        np.save(f"bags/s{index}.npy", np.asarray(bag))
    table = pd.DataFrame(
        {"slide_id": [f"s{index}" for index in range(8)], "label": [f"c{x}" for x in labels]}
    )
    table.to_csv("labels.csv", index=False)
    return table


def test_json_has_null_for_missing_values_and_plain_numbers(tmp_path):
    frame = pd.DataFrame({"p": [0.5, np.nan], "n": pd.array([1, None], "Int64"), "id": ["a\udcff", None]})
    data = {"rows": frame, "path": tmp_path, "values": (np.float32(2), np.int64(3), np.inf, np.bool(True))}
    assert parse_strict_json(CommandOutput(data).format_json()) == {
        "rows": [{"p": 0.5, "n": 1, "id": "a\udcff"}, {"p": None, "n": None, "id": None}],
        "path": str(tmp_path),
        "values": [2, 3, None, True],
    }


def test_quiet_keeps_the_report_and_the_summary_of_a_failure():
    assert CommandOutput({}, "report", "summary").format_text(is_quiet=False) == "report\nsummary"
    assert CommandOutput({}, "report", "summary").format_text(is_quiet=True) == "report"
    assert CommandOutput({}, summary="1 failed", exit_code=1).format_text(is_quiet=True) == "1 failed"


def test_every_command_has_short_help_and_the_shared_options(run_cli):
    assert run_cli("-h").stdout == run_cli("--help").stdout
    for name in build_cli().commands:
        result = run_cli(name, "-h")
        assert (result.exit_code, "--quiet" in result.stdout) == (0, True)
        assert ("--json" in result.stdout) == (name not in ("review", "demo")), name


def test_json_before_a_command_without_it_is_refused(run_cli, cohort):
    result = run_cli("--json", "review", "bags", "-o", "project", "--no-browser")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "no JSON output" in result.stderr


def test_commands_print_one_json_object(run_cli, cohort):
    def run_json(command, exit_code=0):
        result = run_cli(*shlex.split(command), "--json")
        assert result.exit_code == exit_code, result.stderr
        return parse_strict_json(result.stdout)

    assert run_json("check bags --labels labels.csv")["problems"] == []
    assert run_json("train bags --labels labels.csv -o model.dyko")["classes"] == ["c0", "c1"]
    explained = run_json("explain model.dyko bags/s0.npy bags/s7.npy -o pages")["slides"]
    assert [row["slide_id"] for row in explained] == ["s0", "s7"]
    summary = run_json("evaluate bags --labels labels.csv --methods probe --shots 2 --repeats 1 -o out")[
        "summary"
    ]
    assert [row["value"] for row in summary] == pytest.approx(
        list(pd.read_csv("out/summary.csv")["value"]), abs=1e-3
    )
    assert len(run_json("suggest bags --count 3 -o next.csv")["slides"]) == 3
    assert len(run_json("search bags --slide s0 --tile 0 --count 5")["tiles"]) == 5
    assert run_json("cache")["removed_count"] == 0
    assert "keep" in [row["name"] for row in run_json("encoders")["encoders"]]

    np.save("bags/invalid.npy", np.full((4, 16), np.nan))
    invalid, *slides = run_json("predict model.dyko bags -o predictions.csv", exit_code=1)["slides"]
    assert (invalid["status"], invalid["prediction"]) == ("failed", None)
    assert [row["prediction"] for row in slides] == list(pd.read_csv("predictions.csv")["prediction"][1:])
    assert "invalid" in run_json("check bags", exit_code=2)["problems"][0]


def test_refused_input_prints_nothing_on_stdout(run_cli):
    result = run_cli("cache", "--older-than", "1", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: --older-than")


def test_quiet_hides_notes_and_the_summary(run_cli, cohort):
    arguments = shlex.split("evaluate bags --labels labels.csv --methods probe --shots 2 --repeats 1 -o out")
    normal, quiet = run_cli(*arguments), run_cli("-q", *arguments)
    assert normal.stdout == f"{quiet.stdout}See out/index.html.\n"
    assert [line for line in normal.stderr.splitlines() if not line.startswith("Warning: ")]
    assert not [line for line in quiet.stderr.splitlines() if not line.startswith("Warning: ")]


@pytest.mark.parametrize(
    ("words", "expected"), [("dyko pre", "predict"), ("dyko embed --max", "--max-tiles")]
)
def test_shell_completes_commands_and_flags(run_cli, monkeypatch, words, expected):
    monkeypatch.setenv("_DYKO_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", words)
    monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
    assert run_cli().stdout.split() == [expected]


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_completion_script_loads_in_bash():
    command = shlex.join(
        [sys.executable, "-c", "from dyko.cli.main import main; main()", "--show-completion"]
    )
    result = subprocess.run(
        ["bash", "-c", f'eval "$({command}; :)"; complete -p dyko'], capture_output=True, text=True
    )
    assert "_dyko_completion" in result.stdout, result.stderr
