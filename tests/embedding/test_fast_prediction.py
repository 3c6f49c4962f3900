"""`dyko predict --fast`, from slides to predictions."""

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.core.errors import InputError
from dyko.encoders.image import NetworkEncoder
from tests.slides import slide_files

TILE_PX = 56
LESION_COLOR = (110, 60, 160)


def write_slide(path, side_tiles, seed, has_lesion):
    pixels = slide_files.make_tissue(side_tiles * TILE_PX, side_tiles * TILE_PX, seed)
    if has_lesion:
        lesion = slice(2 * TILE_PX, 5 * TILE_PX)
        pixels[lesion, lesion] = slide_files.make_tissue(3 * TILE_PX, 3 * TILE_PX, seed, LESION_COLOR)
    slide_files.save_tiff(path, pixels, mpp=2)


@pytest.fixture(scope="module")
def training_bags(tmp_path_factory, encoder_path):
    directory = tmp_path_factory.mktemp("training")
    for index in range(6):
        write_slide(directory / "slides" / f"{index}.tif", 18, index, index % 2)
    dyko.embed(directory / "slides", directory / "features", encoder=encoder_path)
    return [dyko.read_bag(directory / "features" / f"{index}.h5") for index in range(6)]


def test_fast_mode_agrees_and_never_replaces_complete_features(
    run_cli, tmp_path, training_bags, encoder_path, monkeypatch
):
    dyko.Classifier().fit(training_bags, ["normal", "tumor"] * 3).save(tmp_path / "model.dyko")
    for index in range(2):
        write_slide(tmp_path / "slides" / f"{index}.tif", 18, 10 + index, index)
    counts, encode = [], NetworkEncoder.__call__
    monkeypatch.setattr(NetworkEncoder, "__call__", lambda self, x: counts.append(len(x)) or encode(self, x))
    arguments = (
        tmp_path / "model.dyko",
        tmp_path / "slides",
        "-o",
        tmp_path / "p.csv",
        "--encoder",
        encoder_path,
    )
    for flags, expected_count in ((["--fast"], 2 * (36 + 48)), ([], 2 * 18**2), (["--fast"], 0)):
        counts.clear()
        assert run_cli("predict", *arguments, *flags).exit_code == 0
        assert pd.read_csv(tmp_path / "p.csv").prediction.tolist() == ["normal", "tumor"]
        assert sum(counts) == expected_count


@pytest.mark.parametrize(
    ("method", "file_name", "options", "message"),
    [
        ("abmil", "a.tif", {}, "no evidence"),
        ("dyko", "a.tif", {"max_tiles": 5}, "cannot be combined"),
        ("dyko", "a.npy", {}, "only to slides"),
    ],
)
def test_unsupported_use_is_refused(tmp_path, training_bags, method, file_name, options, message):
    model = dyko.Classifier(method=method).fit(training_bags[:4], [0, 1] * 2)
    write_slide(tmp_path / "a.tif", 4, 0, False)
    np.save(tmp_path / "a.npy", training_bags[0].features)
    with pytest.raises(InputError, match=message):
        dyko.predict(model, tmp_path / file_name, tmp_path / "p.csv", fast=True, **options)
