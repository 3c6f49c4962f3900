"""Several inputs, lists of paths, and slides that share an id."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.core.errors import InputError
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs
from tests.slides import slide_files


@pytest.fixture
def feature_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path(f"site-{index % 2}", f"slide {index}.npy") for index in range(8)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        np.save(path, np.random.default_rng(index).normal(size=(20, 8)) + np.eye(8)[index // 4] * 3)
    return paths


def test_overlapping_paths_give_each_file_once(feature_files, tmp_path):
    inputs = find_inputs(["site-0", tmp_path / feature_files[0], feature_files[1], "site-1/../site-0"])
    assert list(inputs.files) == [f"slide {index}" for index in (0, 1, 2, 4, 6)]


def test_text_file_lists_paths(feature_files):
    Path("list.txt").write_bytes("\ufeff# cohort\r\nsite-1/slide 3.npy\r\n\r\nsite-0\r\n".encode())
    assert list(find_inputs("list.txt").files) == [f"slide {index}" for index in (0, 2, 3, 4, 6)]
    assert list(find_inputs(["list.txt", feature_files[1]]).files) == ["slide 1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"site-0\nmissing.svs\n", "'missing.svs' (line 2)"),
        (b"# none\n", "lists no path"),
        ("site-0".encode("utf-16"), "in UTF-8"),
        (b"~no-such-user/a\n" + b"x" * 5000, "(line 2)"),
    ],
)
def test_invalid_list_is_refused(feature_files, run_cli, content, message):
    Path("list.txt").write_bytes(content)
    result = run_cli("check", "list.txt")
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(("source", "message"), [([], "empty"), ([3], "type int"), (None, "type NoneType")])
def test_source_without_paths_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        find_inputs(source)


def test_path_without_inputs_is_reported(feature_files, run_cli):
    Path("unmounted").mkdir()
    result = run_cli("check", "site-0", "unmounted", "site-1")
    assert "Feature files: 8." in result.stdout
    assert result.stderr == "Warning: No input was taken from unmounted.\n"


def test_evaluate_pairs_listed_labels_with_listed_files(feature_files):
    options = {"methods": ["probe"], "shots": [2], "repeats": 1}
    predictions = dyko.evaluate(feature_files[::-1], list("bbbbaaaa"), **options).results.predictions
    labels = dict(zip(predictions["slide_id"], predictions["label"], strict=True))
    assert labels == {f"slide {index}": "ab"[index // 4] for index in range(8)}
    assert len(dyko.evaluate(["site-0", "site-1"], labels, **options).results.design.slides) == 8
    with pytest.raises(InputError, match="no order"):
        dyko.evaluate(["site-0", "site-1"], list("aaaabbbb"), **options)


def test_shell_pattern_over_a_feature_directory_skips_previews(
    write_slides, output_directory, encoder_path, run_cli
):
    slides = write_slides("a", "b", "unselected")
    slide_files.save_png(slides / "blank.png", slide_files.make_glass(99, 99))
    paths = [slides / name for name in ("a.svs", "b.svs", "blank.png")]
    result = run_cli("embed", *paths, "-o", output_directory, "--encoder", encoder_path, "--mpp", 2, "--json")
    statuses = {row["slide_id"]: row["status"] for row in json.loads(result.stdout)["slides"]}
    assert (result.exit_code, statuses) == (1, {"a": "done", "b": "done", "blank": "no tissue"})
    assert find_inputs(sorted(output_directory.glob("[!.]*"))) == find_inputs(output_directory)


def test_slides_with_one_id_fail_without_stopping_the_cohort(
    write_slides, output_directory, encoder_path, run_cli
):
    slides = write_slides("a", "b", "c")
    dyko.embed(slides / "a.svs", output_directory, encoder=encoder_path)
    (slides / "rescan").mkdir()
    shutil.move(slides / "c.svs", slides / "rescan" / "a.svs")

    assert run_cli("embed", slides, "-o", output_directory, "--encoder", encoder_path).exit_code == 1
    table = pd.read_csv(output_directory / "status.csv", index_col="slide_id")
    assert table["status"].to_dict() == {"a": "failed", "b": "done"}
    collision = f"{slides / 'a.svs'} and {slides / 'rescan' / 'a.svs'}"
    assert collision in table["reason"]["a"]
    assert collision in dyko.check(slides, encoder=encoder_path).problems[0]
    for loaded in (
        load_inputs(find_inputs(slides), EmbedOptions(encoder=str(encoder_path))),
        load_inputs(find_inputs(output_directory), EmbedOptions()),
    ):
        assert (list(loaded.files), list(loaded.failures)) == (["b"], ["a"])


def test_quiet_process_prints_nothing_even_at_exit(write_slides, output_directory, encoder_path):
    program = [sys.executable, "-c", "from dyko.cli.main import main; main()"]
    arguments = ["embed", write_slides("a"), "-o", output_directory, "--encoder", encoder_path, "--quiet"]
    result = subprocess.run([*program, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert dyko.info(output_directory / "a.h5")["dyko_version"] == dyko.__version__
