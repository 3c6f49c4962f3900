import json
import os
import shutil

import pytest

import dyko
from dyko.cohort.features import read_feature_header
from dyko.cohort.tables import read_table
from dyko.core.errors import InputError
from dyko.core.files import get_cache_directory
from dyko.slides import fingerprint
from tests.embedding.processes import snapshot_features
from tests.slides import slide_files


def find_rewritten_ids(output_directory, before):
    return {
        name
        for name, file_stat in snapshot_features(output_directory).items()
        if before.get(name) != file_stat
    }


def test_rerun_inherits_options_and_embeds_only_new_or_changed_slides(
    write_slides, output_directory, encoder_path
):
    slides = write_slides("same", "touched", "changed", "truncated")
    slide_files.save_png(slides / "unscaled.png", slide_files.make_tissue(100, 100))
    dyko.embed(slides, output_directory, encoder=encoder_path, tile_um=96, tile_px=48, max_tiles=20, mpp=2)
    before = snapshot_features(output_directory)
    write_slides("changed", "new", seed=9)
    os.utime(slides / "touched.svs", (0, 0))
    os.truncate(output_directory / "truncated.h5", 4000)
    assert set(dyko.embed(slides, output_directory).status) == {"done"}
    assert find_rewritten_ids(output_directory, before) == {"changed", "new", "truncated"}
    assert (
        read_feature_header(output_directory / "new.h5").origin
        == read_feature_header(output_directory / "same.h5").origin
    )


def test_checksum_detects_an_edit_that_the_fingerprint_misses(
    tmp_path, output_directory, encoder_path, monkeypatch
):
    monkeypatch.setattr(fingerprint, "SAMPLE_BYTES", 8)
    pixels = slide_files.make_tissue(128, 128)
    path = slide_files.save_tiff(tmp_path / "a.tif", pixels, 2, compression=None)
    dyko.embed(path, output_directory, encoder=encoder_path)
    before, expected_fingerprint = snapshot_features(output_directory), fingerprint.compute_fingerprint(path)
    pixels[5, 5, 0] += 1
    slide_files.save_tiff(path, pixels, 2, compression=None)
    assert fingerprint.compute_fingerprint(path) == expected_fingerprint
    dyko.embed(path, output_directory)
    assert find_rewritten_ids(output_directory, before) == {"a"}


@pytest.mark.parametrize("option", ["encoder", "tile_um", "tile_px", "max_tiles", "mpp", "regions"])
def test_changed_options_require_overwrite(
    tmp_path, output_directory, encoder_path, other_encoder_path, option
):
    path = slide_files.save_png(tmp_path / "a.png", slide_files.make_tissue(200, 200))
    regions = tmp_path / "regions.geojson"
    regions.write_text(json.dumps({"type": "Polygon", "coordinates": [[[0, 0], [99, 0], [0, 99]]]}))
    other_values = {
        "encoder": other_encoder_path,
        "tile_um": 99,
        "tile_px": 40,
        "max_tiles": 2,
        "mpp": 3,
        "regions": regions,
    }
    dyko.embed(path, output_directory, encoder=encoder_path, mpp=2)
    before, status = snapshot_features(output_directory), (output_directory / "status.csv").read_bytes()
    with pytest.raises(InputError, match="`overwrite`"):
        dyko.embed(path, output_directory, **{option: other_values[option]})
    dyko.embed(path, output_directory, overwrite=True)  # with no other option, it changes nothing
    assert snapshot_features(output_directory) == before
    assert (output_directory / "status.csv").read_bytes() == status
    dyko.embed(path, output_directory, overwrite=True, **{option: other_values[option]})
    assert find_rewritten_ids(output_directory, before) == {"a"}
    before = snapshot_features(output_directory)
    assert dyko.embed(path, output_directory).status.tolist() == ["done"]
    assert snapshot_features(output_directory) == before


def test_features_of_different_encoders_are_not_mixed(
    write_slides, output_directory, encoder_path, other_encoder_path
):
    slides = write_slides("a", "b")
    dyko.embed(slides / "a.svs", output_directory, encoder=encoder_path)
    with pytest.raises(InputError, match="other weights"):
        dyko.embed(slides / "b.svs", output_directory, encoder=other_encoder_path)
    shutil.rmtree(output_directory / ".dyko")  # as in a copy of the feature files alone, on another machine
    shutil.rmtree(get_cache_directory())
    with pytest.raises(InputError, match="Set `encoder` to that directory"):
        dyko.embed(slides / "b.svs", output_directory)
    dyko.embed(
        slides / "b.svs",
        output_directory,
        encoder=shutil.copytree(encoder_path, output_directory.parent / "renamed"),
    )
    assert read_table(output_directory / "status.csv").slide_id.tolist() == ["a", "b"]


def test_different_slide_with_the_same_id_is_rejected(write_slides, tmp_path, output_directory, encoder_path):
    moved = write_slides("a").rename(tmp_path / "moved")
    dyko.embed(moved, output_directory, encoder=encoder_path)
    before = snapshot_features(output_directory)
    table = dyko.embed(write_slides("a"), output_directory)  # the same slide at another path
    assert table.status.tolist() == ["done"]
    with pytest.raises(InputError, match="another slide of that name"):
        dyko.embed(write_slides("a", seed=5), output_directory)
    assert snapshot_features(output_directory) == before


@pytest.mark.parametrize("name", ["a.h5", "status.csv", "previews/a.jpg"])
def test_foreign_files_require_overwrite(write_slides, output_directory, encoder_path, name):
    (output_directory / "previews").mkdir(parents=True)
    (output_directory / name).write_text("user data")
    with pytest.raises(InputError, match="`overwrite`"):
        dyko.embed(write_slides("a"), output_directory, encoder=encoder_path)
    assert (output_directory / name).read_text() == "user data"
    table = dyko.embed(write_slides("a"), output_directory, encoder=encoder_path, overwrite=True)
    assert table.status.tolist() == ["done"]


def test_failure_keeps_earlier_features_and_no_tissue_archives_them(
    write_slides, output_directory, encoder_path
):
    slides = write_slides("corrupt", "emptied")
    dyko.embed(slides, output_directory, encoder=encoder_path)
    before = snapshot_features(output_directory)
    slide_files.corrupt_blocks(slides / "corrupt.svs", range(6))
    slide_files.save_svs(slides / "emptied.svs", slide_files.make_glass(336, 448), mpp=2)
    table = dyko.embed(slides, output_directory)
    assert table.status.tolist() == ["failed", "no tissue"]
    assert "earlier feature file was kept" in table.reason[0]
    assert snapshot_features(output_directory) == {"corrupt": before["corrupt"]}
    assert snapshot_features(output_directory / ".dyko") == {"emptied": before["emptied"]}


@pytest.mark.parametrize(
    ("name", "regions_path"), [("a", "a.geojson"), ("regions", "regions.geojson"), ("a", "")]
)
def test_inherited_regions_apply_only_to_their_own_slide(
    write_slides, tmp_path, output_directory, encoder_path, name, regions_path
):
    slides = write_slides("a", "b")
    square = [[0, 0], [112, 0], [112, 112], [0, 112]]
    (tmp_path / f"{name}.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [square]}))
    table = dyko.embed(
        slides / "a.svs", output_directory, encoder=encoder_path, regions=tmp_path / regions_path
    )
    assert table.tiles.tolist() == [4]
    table = dyko.embed(slides / "b.svs", output_directory)
    assert (table.tiles.tolist(), "no regions file" in table.reason[0]) == ([48], True)
    before = snapshot_features(output_directory)
    assert dyko.embed(slides, output_directory, overwrite=True).tiles.tolist() == [4, 48]
    assert snapshot_features(output_directory) == before


def test_unusual_file_name_keeps_one_status_row(tmp_path, output_directory, encoder_path, caplog):
    caplog.set_level("ERROR", "dyko")  # parallel pytest cannot serialize a log record with such a name
    for name in ("space ", os.fsdecode(b"caf\xe9")):
        slide_files.save_png(tmp_path / "slides" / f"{name}.png", slide_files.make_tissue(100, 100))
    (tmp_path / "slides/dangling.vms").symlink_to("missing")
    table = dyko.embed(tmp_path / "slides", output_directory, encoder=encoder_path)
    assert table.status.tolist().count("unsupported") == 2
    dyko.embed(tmp_path / "slides", output_directory, encoder=encoder_path, mpp=2)
    assert read_table(output_directory / "status.csv").status.tolist() == ["done", "failed", "done"]
