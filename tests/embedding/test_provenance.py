"""Features that are outdated, or that do not match a model, are never used silently."""

import json
import shutil

import pandas as pd
import pytest

import dyko
from dyko.cohort.features import read_feature_header
from dyko.cohort.metadata import FeatureHeader, Origin
from dyko.core.errors import InputError
from dyko.embedding.config import EmbedOptions
from dyko.embedding.confounding import require_unconfounded_extraction
from dyko.embedding.inputs import Preflight, find_inputs, load_inputs
from tests.slides import slide_files


@pytest.fixture
def slides(write_slides):
    return write_slides("a", "b", "c", "d")


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "labels.csv").write_text("slide_id,label\na,x\nb,x\nc,y\nd,y\n")
    return tmp_path / "labels.csv"


@pytest.fixture
def write_regions(tmp_path):
    def write_regions(slide_ids, name="Tumor"):
        geometry = {"type": "Polygon", "coordinates": [[[0, 0], [224, 0], [224, 224], [0, 224], [0, 0]]]}
        feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}
        (tmp_path / "regions").mkdir(exist_ok=True)
        for slide_id in slide_ids:
            (tmp_path / f"regions/{slide_id}.geojson").write_text(json.dumps(feature))
        return tmp_path / "regions"

    return write_regions


@pytest.fixture
def train_model(labels, tmp_path):
    return lambda source, **options: dyko.train(
        source, labels, tmp_path / "m.dyko", method="probe", **options
    )


@pytest.fixture
def find_predicted_ids(tmp_path):
    def find_predicted_ids(model, source, **options):
        table = dyko.predict(model, source, tmp_path / "predictions.csv", **options).slides
        return "".join(table.slide_id[table.prediction.notna()])

    return find_predicted_ids


def test_features_of_a_slide_that_later_failed_are_not_used(
    slides, output_directory, encoder_path, train_model, find_predicted_ids, write_slides, tmp_path
):
    dyko.embed(slides, output_directory, encoder=encoder_path)
    model = train_model(output_directory)
    (slides / "b.svs").write_bytes(b"truncated")
    dyko.embed(slides, output_directory)
    assert find_predicted_ids(model, output_directory) == "acd"
    (tmp_path / "link.h5").symlink_to(output_directory / "b.h5")
    for source in (output_directory / "b.h5", tmp_path / "link.h5"):
        with pytest.raises(InputError, match="from an earlier run"):
            find_predicted_ids(model, source)
    with pytest.raises(InputError, match="b: Its feature file is from an earlier run"):
        train_model(output_directory)
    dyko.embed(write_slides("b", seed=1), output_directory)
    assert find_predicted_ids(model, output_directory) == "abcd"


def test_changed_slide_is_outdated_before_and_during_the_next_run(
    slides, output_directory, encoder_path, write_slides, tmp_path, monkeypatch
):
    dyko.embed(slides, output_directory, encoder=encoder_path)
    write_slides("c", seed=9)
    assert list(find_inputs(tmp_path).failures) == ["c"]

    def interrupt_run(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("dyko.workflows.embed.run_jobs", interrupt_run)
    with pytest.raises(KeyboardInterrupt):
        dyko.embed(slides, output_directory)
    assert list(load_inputs(find_inputs(output_directory), EmbedOptions()).files) == ["a", "b", "d"]


@pytest.mark.parametrize(("max_tiles", "expected_count"), [(None, 48), (7, 7)])
def test_new_slides_are_sampled_only_on_request(slides, encoder_path, train_model, max_tiles, expected_count):
    model = train_model(slides, encoder=encoder_path, max_tiles=5)
    files = load_inputs(find_inputs(slides / "a.svs"), EmbedOptions(max_tiles=max_tiles), model.origin_).files
    assert read_feature_header(files["a"]).tile_count == expected_count


def test_model_and_input_must_cover_the_same_area(
    slides, encoder_path, train_model, write_regions, find_predicted_ids, tmp_path
):
    regions = write_regions("abcd")
    region_model = train_model(slides, encoder=encoder_path, regions=regions)
    tissue_model = train_model(slides, encoder=encoder_path)
    with pytest.raises(InputError, match="trained inside drawn regions"):
        find_predicted_ids(region_model, slides)
    with pytest.raises(InputError, match="trained inside drawn regions"):
        dyko.explain(region_model, slides, tmp_path / "pages")
    (regions / "c.geojson").unlink()
    write_regions("d", "Ignore*")
    assert find_predicted_ids(region_model, slides, regions=regions) == "ab"
    assert find_predicted_ids(tissue_model, slides, regions=regions) == "abcd"
    dyko.embed(slides, tmp_path / "features", encoder=encoder_path, regions=regions)
    assert find_predicted_ids(region_model, tmp_path / "features") == "ab"
    assert find_predicted_ids(tissue_model, tmp_path / "features") == "cd"


@pytest.mark.parametrize(("digest", "expected_area"), [("", "tissue"), ("0123", "regions")])
def test_area_of_a_version_1_file_follows_from_its_regions_digest(digest, expected_area):
    values = {"origin": {"repeatable": True}, "extra": {"regions": digest}, "tile_count": 1, "feature_dim": 1}
    origin = FeatureHeader.parse(values, "file").origin
    assert (origin.area, origin.tiling_version) == (expected_area, 1)


@pytest.mark.parametrize("setting", [{"area": "regions"}, {"max_tiles": 9}, {"tiling_version": 2}])
def test_setting_that_separates_the_classes_is_rejected(setting):
    default = Origin(repeatable=True, area="tissue")
    other = default.model_copy(update=setting)
    require_unconfounded_extraction([default, other, default, default], "xxyy")
    with pytest.raises(InputError, match="would learn that difference"):
        require_unconfounded_extraction([other, other, default, default], "xxyy")


def test_tiling_version_is_recorded_and_inherited(slides, output_directory, encoder_path, monkeypatch):
    def read_version(slide_id):
        return read_feature_header(output_directory / f"{slide_id}.h5").origin.tiling_version

    monkeypatch.setattr("dyko.embedding.config.TILING_VERSION", 1)
    dyko.embed(slides / "a.svs", output_directory, encoder=encoder_path)
    monkeypatch.setattr("dyko.embedding.config.TILING_VERSION", 2)
    shutil.rmtree(output_directory / ".dyko")
    dyko.embed(slides / "b.svs", output_directory, encoder=encoder_path)
    assert read_version("b") == 1
    dyko.embed(slides, output_directory, encoder=encoder_path, overwrite=True)
    assert read_version("a") == read_version("b") == 2
    newer = read_feature_header(output_directory / "a.h5").origin.model_copy(update={"tiling_version": 99})
    with pytest.raises(InputError, match="Upgrade dyko"):
        load_inputs(find_inputs(slides), EmbedOptions(), newer)


def test_table_overrides_the_stored_resolution(write_slides, output_directory, encoder_path, tmp_path):
    slides = write_slides("a", "b")
    slide_files.save_png(slides / "c.png", slide_files.make_tissue(200, 200))
    pd.DataFrame({"slide_id": ["a", "c"], "mpp": [1, 2]}).to_csv(tmp_path / "mpp.csv", index=False)
    options = {"encoder": encoder_path, "mpp": tmp_path / "mpp.csv"}
    for run_options in (options, {}, {"mpp": 2}):  # a rerun keeps the override
        table = dyko.embed(slides, output_directory, **run_options)
        assert table.tiles.tolist()[:2] == [12, 48]
        assert "not its stored 2" in table.reason[0]
    sample = Preflight(find_inputs(slides / "a.svs"), EmbedOptions(**options)).embed_smallest_slide()
    assert read_feature_header(sample.files["a"]).mpp == 1
