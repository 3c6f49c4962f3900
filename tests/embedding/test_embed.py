import json
import logging
import socket

import h5py
import numpy as np
import pytest
import torch
from openslide import OpenSlide
from PIL import Image

import dyko
from dyko.cohort.features import read_bag, read_feature_header
from dyko.cohort.tables import read_table
from dyko.embedding import cluster, extraction, runner
from dyko.embedding.extraction import EncoderWorker
from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import resolve_encoder
from tests.slides import slide_files


def read_status(output_directory):
    return read_table(output_directory / "status.csv").set_index("slide_id")


def test_each_row_is_the_feature_of_the_tile_at_its_coordinates(
    run_cli, write_slides, output_directory, encoder_path
):
    path = write_slides("a") / "a.svs"
    result = run_cli("embed", path, "-o", output_directory, "--encoder", encoder_path, "--tile-px", 56)
    assert result.exit_code == 0
    bag = read_bag(output_directory / "a.h5")
    assert (bag.mpp, bag.tile_side, bag.origin.tile_um, bag.origin.encoder) == (2, 56, 112, "tiny")
    assert bag.coords.tolist() == [[x, y] for y in range(0, 336, 56) for x in range(0, 448, 56)]
    tiles = [
        OpenSlide(path).read_region(xy, 0, (56, 56)).convert("RGB") for xy in bag.coords.astype(int).tolist()
    ]
    model = load_image_encoder(resolve_encoder(str(encoder_path)), torch.device("cpu"))
    np.testing.assert_allclose(bag.features, model(torch.from_numpy(np.stack(tiles))), atol=0.05)
    assert bag.origin.revision == model.revision
    with h5py.File(output_directory / "a.h5") as file:
        assert (file["features"].shape, file["coords"].dtype) == ((48, 32), np.int64)


def test_output_contains_no_label_image_or_path(write_slides, output_directory, encoder_path):
    slides = write_slides("a")
    dyko.embed(slides, output_directory, encoder=encoder_path)
    visible = sorted(
        str(file.relative_to(output_directory))
        for file in output_directory.rglob("*.*")
        if ".dyko" not in file.parts
    )
    assert visible == ["a.h5", "previews/a.jpg", "status.csv"]
    preview = np.asarray(Image.open(output_directory / "previews/a.jpg")).astype(int)
    assert preview.shape == (336, 448, 3)
    assert np.abs(preview - slide_files.LABEL_COLOR).max(-1).min() > 80
    assert preview[56, :, 0].mean() < preview[28, :, 0].mean() - 60  # a tile's outline
    assert not any(
        str(directory).encode() in (output_directory / "a.h5").read_bytes()
        for directory in (slides, encoder_path)
    )


def test_every_input_has_a_status_row(run_cli, write_slides, output_directory, encoder_path):
    slides = write_slides("good", "nested/=1+1", "one bad block", "many bad blocks")
    slide_files.save_svs(slides / "one bad block.svs", slide_files.make_tissue(1120, 1120), mpp=2)
    slide_files.corrupt_blocks(slides / "one bad block.svs", [0])
    slide_files.corrupt_blocks(slides / "many bad blocks.svs", range(3))
    slide_files.save_svs(slides / "blank.svs", slide_files.make_glass(336, 448), mpp=2)
    slide_files.save_png(slides / "72 dpi.png", slide_files.make_tissue(100, 100), dpi=(72, 72))
    truncated = slide_files.save_png(
        slides / "truncated.png", slide_files.make_tissue(300, 300), dpi=(12700, 12700)
    )
    truncated.write_bytes(truncated.read_bytes()[:-5000])
    (slides / "empty.svs").touch()
    result = run_cli("embed", slides, "-o", output_directory, "--encoder", encoder_path)
    table = read_status(output_directory)
    assert result.exit_code == 1
    assert table[["status", "tiles"]].T.to_dict("list") == {
        "72 dpi": ["unsupported", "0"],
        "=1+1": ["done", "48"],
        "blank": ["no tissue", "0"],
        "truncated": ["failed", "0"],
        "empty": ["unsupported", "0"],
        "good": ["done", "48"],
        "many bad blocks": ["failed", "0"],
        "one bad block": ["done", "396"],
    }
    assert "`mpp`" in table.reason["72 dpi"]
    assert "more than 5%" in table.reason["many bad blocks"]
    assert table.reason["one bad block"] == "Corrupt tiles dropped: 4."
    assert sorted(file.stem for file in output_directory.glob("*.h5")) == ["=1+1", "good", "one bad block"]


def test_corrupt_blocks_that_hide_tissue_are_counted(tmp_path, output_directory, encoder_path):
    path = slide_files.save_svs(tmp_path / "a.svs", slide_files.make_tissue(560, 1120), mpp=2, levels=(1,))
    slide_files.corrupt_blocks(path, range(10))
    assert dyko.embed(path, output_directory, encoder=encoder_path).status.tolist() == ["failed"]


@pytest.mark.parametrize(("nonfinite_count", "status", "tile_count"), [(1, "done", 47), (48, "failed", 0)])
def test_nonfinite_features_are_not_stored(
    write_slides, output_directory, encoder_path, monkeypatch, nonfinite_count, status, tile_count
):
    encode = EncoderWorker._encode_batch

    def encode_with_overflow(self, batch):
        batch, features = encode(self, batch)
        features[batch.indices < nonfinite_count, 3] = np.inf
        return batch, features

    monkeypatch.setattr(EncoderWorker, "_encode_batch", encode_with_overflow)
    table = dyko.embed(write_slides("a"), output_directory, encoder=encoder_path)
    assert table.iloc[0, 1:3].tolist() == [status, tile_count]
    assert (output_directory / "a.h5").exists() == (status == "done")


def test_mpp_table_sets_the_scale_of_each_listed_slide(
    run_cli, write_slides, output_directory, encoder_path, tmp_path
):
    slides = write_slides("stored")
    for name in ("a", "b"):
        slide_files.save_png(slides / f"{name}.png", slide_files.make_tissue(112, 112))
    rejected = run_cli("embed", slides / "a.png", "-o", output_directory, "--encoder", encoder_path)
    assert (rejected.exit_code, "--mpp" in rejected.stderr) == (2, True)
    assert read_status(output_directory).status["a"] == "unsupported"
    (tmp_path / "mpp.csv").write_text("slide_id,mpp\na.png,1\nb,4\nstored,1\n")
    result = run_cli(
        "embed", slides, "-o", output_directory, "--encoder", encoder_path, "--mpp", tmp_path / "mpp.csv"
    )
    mpps = [read_feature_header(output_directory / f"{name}.h5").mpp for name in ("a", "b", "stored")]
    assert mpps == [1, 4, 1]
    assert "not its stored 2" in result.stderr
    assert "not its stored 2" in read_status(output_directory).reason["stored"]


@pytest.mark.parametrize(
    "flags",
    [
        ("--mpp", "0"),
        ("--mpp", "nan"),
        ("--mpp", "352"),
        ("--mpp", "0,5"),
        ("--tile-px", "99999"),
        ("--device", "tpu"),
        ("--encoder", "nothing"),
    ],
)
def test_invalid_flag_is_rejected_before_any_write(
    run_cli, write_slides, output_directory, encoder_path, flags
):
    result = run_cli("embed", write_slides("a"), "-o", output_directory, "--encoder", encoder_path, *flags)
    assert (result.exit_code, result.stderr.count("\n"), output_directory.exists()) == (2, 1, False)


def test_sampling_and_padding_are_recorded(write_slides, output_directory, encoder_path):
    slides = write_slides("a")
    slide_files.save_png(slides / "small.png", slide_files.make_tissue(40, 48))
    table = dyko.embed(slides, output_directory, encoder=encoder_path, max_tiles=10, mpp=2)
    assert table.tiles.tolist() == [10, 1]
    assert table.reason.tolist() == [
        "An even sample of 48 tiles.",
        "Smaller than a tile, so background was added.",
    ]
    header = read_feature_header(output_directory / "a.h5")
    assert (header.origin.max_tiles, header.extra["tiles_found"]) == (10, 48)


def test_regions_are_relative_to_bounds_and_unscanned_tiles_are_dropped(
    tmp_path, output_directory, encoder_path
):
    pixels = slide_files.make_tissue(448, 672)
    pixels[:, 224:448] = 255
    slide_files.save_scn(tmp_path / "a.scn", pixels, (1000, 500), (4000, 4000))
    ring = [[0, 0], [448, 0], [448, 224], [0, 224]]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    dyko.embed(tmp_path, output_directory, encoder=encoder_path, regions=tmp_path)
    assert read_bag(output_directory / "a.h5").coords.tolist() == [[1000, 500]]


def test_long_run_logs_faster_options_once(write_slides, output_directory, encoder_path, monkeypatch, caplog):
    monkeypatch.setattr(runner, "MIN_ESTIMATION_SECONDS", 0)
    monkeypatch.setattr(runner, "LONG_RUN_SECONDS", 0)
    with caplog.at_level(logging.INFO, "dyko"):
        dyko.embed(write_slides("a", "b"), output_directory, encoder=encoder_path)
    [advice] = [line for line in caplog.messages if "hours" in line]
    assert "dinov2-small" in advice
    assert "`max_tiles`" in advice


def test_slides_are_distributed_over_all_devices(write_slides, output_directory, encoder_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 3)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert [str(device) for device in extraction.select_devices(None)] == ["cuda:0", "cuda:1", "cuda:2"]
        assert [str(device) for device in extraction.select_devices("cuda:1")] == ["cuda:1"]
    used_encoders, encode_tiles = set(), EncoderWorker.encode_tiles
    monkeypatch.setattr(extraction, "select_devices", lambda _: [torch.device("cpu")] * 3)
    monkeypatch.setattr(
        EncoderWorker,
        "encode_tiles",
        lambda self, *args: used_encoders.add(self.encoder) or encode_tiles(self, *args),
    )
    thread_count = torch.get_num_threads()
    assert set(dyko.embed(write_slides(*"abc"), output_directory, encoder=encoder_path).status) == {"done"}
    assert (len(used_encoders), torch.get_num_threads()) == (3, thread_count)


def test_real_slides_are_embedded(data_directory, output_directory, encoder_path):
    table = dyko.embed(
        data_directory / "slides", output_directory, encoder=encoder_path, mpp=0.5, max_tiles=8
    ).set_index("slide_id")
    assert table.tiles.to_dict() == {
        "CMU-1-Small-Region": 8,
        "camelyon_jpeg": 0,
        "kidney-48-5": 1,
        "tcga-cr-7395-01a-01-ts1": 8,
    }
    assert "too coarse" in table.reason["camelyon_jpeg"]


@pytest.mark.parametrize("scheme", ["tcp", "nonsense"])
def test_unusable_scheduler_is_rejected_before_any_write(
    run_cli, write_slides, output_directory, encoder_path, monkeypatch, scheme
):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # it does not listen, so connections are refused
        address = f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}"
        flags = "-o", output_directory, "--encoder", encoder_path, "--scheduler", address
        result = run_cli("embed", write_slides("a"), *flags)
    assert (result.exit_code, result.stderr.count("\n"), output_directory.exists()) == (2, 1, False)
    assert "Give --scheduler as tcp://HOST:PORT" in result.stderr
