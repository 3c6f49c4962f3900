import shutil

import numpy as np
import pytest
import tifffile

import dyko
from dyko.cohort.features import read_bag, read_feature_header
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.files import get_cache_directory
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs
from dyko.embedding.provenance import resolve_space
from tests.slides import slide_files


def test_slides_and_feature_files_are_distinguished(write_slides, output_directory, encoder_path, tmp_path):
    slides = write_slides("a", "b")
    dyko.embed(slides, output_directory, encoder=encoder_path)
    assert find_inputs(slides).are_slides
    files = {slide_id: output_directory / f"{slide_id}.h5" for slide_id in "ab"}
    assert find_inputs(output_directory).files == find_inputs(tmp_path).files == files
    assert load_inputs(find_inputs(output_directory).select(["b"]), EmbedOptions()).files == {"b": files["b"]}
    with pytest.raises(InputError, match="`max_tiles`"):
        load_inputs(find_inputs(output_directory), EmbedOptions(max_tiles=3))
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no slide"):
        find_inputs(tmp_path / "empty")


def test_slide_among_feature_files_is_not_left_out(write_slides, output_directory, encoder_path):
    slides = write_slides("a", "b", "c")
    dyko.embed(slides, output_directory, encoder=encoder_path)
    slide_files.save_png(output_directory / "figure.png", slide_files.make_glass(9, 9))
    assert list(find_inputs(output_directory).files) == ["a", "b", "c"]
    shutil.copy(slides / "a.svs", output_directory / "new.svs")
    with pytest.raises(InputError, match=r"slides with other ids: new\.svs"):
        find_inputs(output_directory)


def test_cache_is_keyed_on_content_weights_and_tiling(write_slides, encoder_path, other_encoder_path):
    slides = write_slides("a")
    slide_files.save_png(slides / "blank.png", slide_files.make_glass(99, 99))

    def get_cache_entry(name="a", **options):
        loaded = load_inputs(
            find_inputs(slides), EmbedOptions(**{"encoder": encoder_path, "mpp": 2} | options)
        )
        assert loaded.failures["blank"].status == "no tissue"
        assert loaded.files[name].is_relative_to(get_cache_directory())
        return loaded.files[name], loaded.files[name].stat().st_mtime_ns

    first = get_cache_entry()
    shutil.copy(slides / "a.svs", slides / "copy.svs")
    assert get_cache_entry("copy") == get_cache_entry(mpp=3) == first  # the stored scale takes precedence
    others = [
        get_cache_entry(encoder=other_encoder_path),
        get_cache_entry(tile_um=100),
        get_cache_entry(max_tiles=5),
    ]
    write_slides("a", seed=7)
    assert len({path for path, _ in [first, *others, get_cache_entry()]}) == 5


def test_slides_with_colliding_fingerprints_get_separate_features(tmp_path, encoder_path):
    (tmp_path / "slides").mkdir()
    for seed, name in enumerate("ab"):
        pixels = np.full((5000, 2000, 3), 245, np.uint8)
        pixels[20:70, :200] = slide_files.make_tissue(50, 200, seed)
        tifffile.imwrite(tmp_path / "slides" / f"{name}.tif", pixels)
    inputs = find_inputs(tmp_path / "slides")
    a, b = map(read_bag, load_inputs(inputs, EmbedOptions(encoder=encoder_path, mpp=2)).files.values())
    assert a.slide_fingerprint == b.slide_fingerprint
    assert not np.array_equal(a.features, b.features)


def test_slides_match_the_reference_origin_or_are_rejected(write_slides, encoder_path, other_encoder_path):
    inputs = find_inputs(write_slides("a"))
    training_options = EmbedOptions(encoder=encoder_path, tile_um=90, tile_px=40, max_tiles=9)
    trained = load_inputs(inputs, training_options).files
    reference_origin = read_feature_header(trained["a"]).origin
    assert load_inputs(inputs, EmbedOptions(max_tiles=9), reference_origin).files == trained
    for options, origin, expected_message in [
        ({"encoder": other_encoder_path}, reference_origin, "other weights"),
        (
            {"encoder": encoder_path},
            reference_origin.model_copy(update={"revision": "older"}),
            "revision older",
        ),
        ({"encoder": encoder_path, "tile_um": 112}, reference_origin, "`tile_um` 90"),
        ({"encoder": encoder_path}, Origin(), "encoder.*tile size"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            load_inputs(inputs, EmbedOptions(**options), origin)


@pytest.mark.parametrize(
    ("stored", "declared", "name", "space"),
    [
        (None, None, None, None),
        (None, "uni", "uni", "uni"),
        ("conch_v15", None, "conch_v15", "conch-v1.5"),
        ("conch_v15", "conch-z", "conch-z", "conch-v1.5"),
        ("mahmood-uni-0123abcd", None, "uni", "uni"),
        ("gigapath", None, "gigapath", "gigapath"),
        ("ctranspath", None, "ctranspath", "ctranspath"),
        ("resnet50", None, "resnet50", "resnet50"),
        ("gigapath", "gigapath", "gigapath", "gigapath"),
    ],
)
def test_external_encoder_name_is_normalized(stored, declared, name, space):
    origin = resolve_space(Origin(encoder=stored, tile_um=128), declared)
    assert origin == Origin(encoder=name, space=space, tile_um=128)
    assert resolve_space(origin, declared) == origin


@pytest.mark.parametrize(
    "stored", [{"encoder": "uni_v1"}, {"encoder": "gigapath"}, {"encoder": "x", "space": "y"}]
)
def test_conflicting_declared_encoder_is_rejected(stored):
    with pytest.raises(InputError, match="`encoder` is keep"):
        resolve_space(Origin(**stored), "keep")


def test_unregistered_name_may_be_declared_as_a_directory(encoder_path):
    assert resolve_space(Origin(encoder="my_vit"), str(encoder_path)).space.startswith("local-")
