"""Outputs in the layouts of slide2vec 7.1 and LazySlide 0.13."""

import json
import struct

import numpy as np
import pytest
import torch
import zarr
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet

import dyko
from dyko.cohort.bag import EmptyBagError
from dyko.cohort.discovery import find_feature_files, walk_files
from dyko.cohort.features import read_bag
from dyko.core.errors import InputError
from tests.cohort.files import create_empty_files, make_coords, make_features

FEATURES, COORDS = make_features(), make_coords(stride=448)


def save_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def save_slide2vec(root, slide_id, suffix=".pt", annotation="", **overrides):
    metadata = {"artifact_type": "tile_embeddings", "num_tiles": 6, "feature_dim": 8, "encoder_name": "uni2"}
    metadata |= {"tile_size_lv0": 448, "requested_tile_size_px": 224, "requested_spacing_um": 0.5}
    path = root / "tile_embeddings" / annotation / f"{slide_id}{suffix}"
    save_json(path.with_suffix(".meta.json"), metadata | overrides)
    if overrides.get("num_tiles") == 0:
        return
    if suffix == ".pt":
        torch.save(torch.from_numpy(FEATURES), path)
    else:
        np.savez_compressed(path, features=FEATURES, tile_index=np.arange(6))
    tiles = root / "tiles" / annotation
    save_json(tiles / f"{slide_id}.coordinates.meta.json", {"slide": {"base_spacing_um": 0.25}})
    np.savez_compressed(tiles / f"{slide_id}.coordinates.npz", x=COORDS[:, 0], y=COORDS[:, 1])


def save_lazyslide(path, encoders=("uni2",), zarr_format=3):
    spec = {"width": 224, "height": 224, "mpp": 0.5, "base_downsample": 2.0}
    attributes = {"slide_properties": {"mpp": 0.25}, "tile_spec": {"tiles": spec}}
    root = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    for name in (*(f"{encoder}_tiles" for encoder in encoders), "uni2_tiles_text_similarity"):
        table = root.create_group(f"tables/{name}", attributes={"region": "tiles"})
        table.create_array("X", data=FEATURES, chunks=(2, 8))
        table.create_array("obs/tile_id", data=np.arange(6))
    boxes = [
        struct.pack("<BIII10d", 1, 3, 1, 5, x + 448, y, x + 448, y + 448, x, y + 448, x, y, x + 448, y)
        for x, y in COORDS[::-1]
    ]
    columns = {
        "tile_id": Array([5, 4, 3, 2, 1, 0], DataType.int64()),
        "geometry": Array(boxes, DataType.binary()),
    }
    root.create_group("shapes/tiles")
    write_parquet(Table.from_pydict(columns), path / "shapes/tiles/shapes.parquet")
    return path


def assert_complete_bag(bag):
    np.testing.assert_array_equal(bag.features, FEATURES)
    np.testing.assert_array_equal(bag.coords, COORDS)
    assert (bag.slide_id, bag.tile_side, bag.mpp) == ("a.1", 448, 0.25)
    assert (bag.origin.encoder, bag.origin.tile_um, bag.origin.tile_px) == ("uni2", 112, 224)


@pytest.mark.parametrize(("suffix", "annotation"), [(".pt", ""), (".npz", ""), (".pt", "tumor")])
def test_a_slide2vec_directory_is_read_with_its_metadata(tmp_path, suffix, annotation):
    save_slide2vec(tmp_path, "a.1", suffix, annotation)
    save_slide2vec(tmp_path, "glass", annotation=annotation, num_tiles=0)
    create_empty_files(
        tmp_path, "preview/mask/a.1.png", "slide_embeddings/a.1.pt", "slide_latents/a.1.pt", "pca.npz"
    )
    files = find_feature_files(tmp_path)
    assert list(files) == ["a.1", "glass"]
    assert_complete_bag(read_bag(files["a.1"]))
    with pytest.raises(EmptyBagError):
        read_bag(files["glass"])
    assert not [path for path in walk_files(tmp_path) if path.suffix == ".png"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"num_tiles": 7}, r"says \(7, 8\)"), ({"artifact_type": "slide_latents"}, "contains slide_latents")],
)
def test_slide2vec_metadata_of_other_content_is_rejected(tmp_path, overrides, message):
    save_slide2vec(tmp_path, "a", **overrides)
    with pytest.raises(InputError, match=message):
        read_bag(tmp_path / "tile_embeddings/a.pt")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_lazyslide_store_is_read_with_its_metadata(tmp_path, zarr_format):
    path = save_lazyslide(tmp_path / "a.1.zarr", zarr_format=zarr_format)
    assert find_feature_files(tmp_path) == find_feature_files(path) == {"a.1": path}
    assert_complete_bag(read_bag(path))


def test_the_encoder_selects_one_of_several_feature_tables(tmp_path):
    path = save_lazyslide(tmp_path / "a.1.zarr", ("uni2", "conch"))
    (problem,) = dyko.check(tmp_path).problems
    assert "conch-projected, uni2. Choose one with `encoder`" in problem
    assert dyko.check(tmp_path, encoder="uni2").problems == []
    assert_complete_bag(read_bag(path / "tables/uni2_tiles"))


def test_a_missing_chunk_is_not_read_as_zeros(tmp_path):
    path = save_lazyslide(tmp_path / "a.zarr")
    (path / "tables/uni2_tiles/X/c/1/0").unlink()
    with pytest.raises(InputError, match="truncated"):
        read_bag(path)


def test_a_codec_outside_the_allowlist_is_rejected(tmp_path):
    path = save_lazyslide(tmp_path / "a.zarr", zarr_format=2)
    metadata_path = path / "tables/uni2_tiles/X/.zarray"
    save_json(
        metadata_path, json.loads(metadata_path.read_text()) | {"filters": [{"id": "delta", "dtype": "<f4"}]}
    )
    with pytest.raises(InputError, match="Zarr filter"):
        read_bag(path)


def test_a_dangling_directory_link_is_reported(tmp_path):
    np.save(tmp_path / "a", FEATURES)
    (tmp_path / "batch-2").symlink_to(tmp_path / "unmounted")
    (problem,) = dyko.check(tmp_path).problems
    assert "batch-2 links to" in problem


def test_patch_images_of_trident_are_not_slides(tmp_path):
    create_empty_files(tmp_path, "a.svs", "20x_256px_0px_overlap/patch_images/a/0_0.png")
    assert list(walk_files(tmp_path)) == [tmp_path / "a.svs"]
