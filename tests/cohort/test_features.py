import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from dyko.cohort.bag import Bag, EmptyBagError
from dyko.cohort.features import read_bag, read_feature_header, write_bag
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from tests.cohort.files import make_coords, make_features, save_h5, save_stamp, save_trident

ORIGIN = Origin(encoder="keep", revision="abc", space="keep", tile_um=128, tile_px=224, repeatable=True)


def assert_example_bag(path):
    bag, header = read_bag(path), read_feature_header(path)
    assert bag.features.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert bag.coords.tolist() == [[0, 0], [256, 0]]
    assert (bag.origin, bag.tile_side, bag.mpp, bag.slide_fingerprint) == (ORIGIN, 256, 0.5, "f00d")
    assert (header.tile_count, header.feature_dim, header.written_by_dyko, header.extra) == (
        2,
        3,
        True,
        {"dropped": 1},
    )


def write_example_bag(path):
    write_bag(
        path, Bag(np.arange(6).reshape(2, 3), make_coords(2), "s", ORIGIN, 256, 0.5, "f00d"), {"dropped": 1}
    )


def test_a_written_bag_round_trips_and_has_trident_attributes(tmp_path):
    write_example_bag(tmp_path / "s.h5")
    assert_example_bag(tmp_path / "s.h5")
    with h5py.File(tmp_path / "s.h5") as file:
        assert (file["coords"].dtype, file["coords"].attrs["patch_size_level0"]) == (np.int64, 256)


def test_the_metadata_json_is_that_of_format_version_1(tmp_path):
    origin_json = (
        '{"encoder":"keep","revision":"abc","space":"keep","tile_um":128.0,"tile_px":224,'
        '"max_tiles":null,"repeatable":true}'
    )
    assert ORIGIN.model_dump_json() == origin_json  # the feature cache hashes these bytes
    write_example_bag(tmp_path / "s.h5")
    with h5py.File(tmp_path / "s.h5") as file:
        assert dict(file.attrs) == {
            "dyko_format": 1,
            "dyko": f'{{"origin":{origin_json},"tile_side":256.0,"mpp":0.5,"slide_fingerprint":"f00d",'
            '"unit":"px","extra":{"dropped":1}}',
        }


def test_format_version_1_still_opens():
    assert_example_bag(Path(__file__).with_name("version-1.h5"))


def test_a_newer_version_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        read_bag(save_h5(tmp_path / "s.h5", {"dyko_format": 2}, other=make_features()))


def test_trident_files_are_read(tmp_path):
    bag = read_bag(save_trident(tmp_path / "a.b.h5", make_features(1100)))
    assert np.array_equal(bag.features, make_features(1100))
    assert np.array_equal(bag.coords, make_coords(1100, 512))
    assert (bag.slide_id, bag.origin.encoder, bag.origin.tile_um, bag.effective_tile_side) == (
        "a.b",
        "uni_v1",
        128,
        512,
    )
    assert (
        read_feature_header(save_trident(tmp_path / "b.h5", make_features(), "None")).origin.encoder is None
    )
    with pytest.raises(EmptyBagError):
        read_bag(save_trident(tmp_path / "c.h5", np.ones(0)))


def test_stamp_needs_the_resolution_for_pixels(tmp_path):
    bag = read_bag(save_stamp(tmp_path / "s.h5", make_features()))
    assert np.array_equal(bag.features, make_features().astype(np.float16))
    assert (bag.origin.encoder, bag.origin.tile_um, bag.get_pixel_geometry()) == ("ctranspath", 256, None)
    coords, side = bag.get_pixel_geometry(0.25)
    assert (coords.tolist(), side) == (make_coords(stride=1024).tolist(), 1024)


def test_legacy_stamp_coordinates_are_converted(tmp_path):
    coords, side = read_bag(
        save_h5(tmp_path / "s.h5", feats=make_features(), coords=make_coords(stride=224))
    ).get_pixel_geometry(0.5)
    assert np.allclose(coords, make_coords(stride=512))
    assert side == 512


def test_clam_geometry_is_read_from_sibling_directories(tmp_path):
    tiling = {"coords": {"patch_size": 256, "downsample": [4.0, 4.0]}}
    save_h5(tmp_path / "patches/s.h5", dataset_attributes=tiling, coords=make_coords())
    save_h5(tmp_path / "h5_files/s.h5", features=make_features(), coords=make_coords())
    (tmp_path / "pt_files").mkdir()
    torch.save(torch.tensor(make_features()), tmp_path / "pt_files/s.pt")
    coords, side = read_bag(tmp_path / "pt_files/s.pt").get_pixel_geometry()
    assert (coords.tolist(), side) == (make_coords().tolist(), 1024)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["s.npy", "s.pt"])
def test_numpy_arrays_are_read(tmp_path, name, order, dtype):
    array = make_features().astype(dtype, order=order)
    torch.save(array, tmp_path / name) if name == "s.pt" else np.save(tmp_path / name, array)
    assert np.array_equal(read_bag(tmp_path / name).features, array)
    assert read_feature_header(tmp_path / name).feature_dim == 8


def test_the_legacy_torch_format_is_rejected_with_a_working_conversion(tmp_path):
    torch.save(torch.tensor(make_features()), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"old\.pt has the legacy format.*weights_only=False"):
        read_bag(tmp_path / "old.pt")
    torch.save(torch.load(tmp_path / "old.pt", weights_only=False), tmp_path / "new.pt")
    assert np.array_equal(read_bag(tmp_path / "new.pt").features, make_features())


def test_tensors_are_read(tmp_path):
    entries = {"features": torch.tensor(make_features()), "coords": torch.tensor(make_coords())}
    torch.save(entries, tmp_path / "s.pt")
    assert np.array_equal(read_bag(tmp_path / "s.pt").coords, make_coords())
    assert read_feature_header(tmp_path / "s.pt").tile_count == 6


@pytest.mark.parametrize("name", ["s.h5", "s.pt", "s.npy"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.95])
def test_a_truncated_file_is_rejected(tmp_path, name, fraction):
    write_bag(tmp_path / "s.h5", Bag(make_features(200)))
    torch.save(torch.tensor(make_features(200)), tmp_path / "s.pt")
    np.save(tmp_path / "s.npy", make_features(200))
    os.truncate(tmp_path / name, int((tmp_path / name).stat().st_size * fraction))
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        read_bag(tmp_path / name)


@pytest.mark.parametrize("name", ["s.pt", "inside.pt", "s.npy"])
def test_no_pickle_runs(tmp_path, name):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(DirectoryCreator(), tmp_path / "s.pt")
    torch.save(np.array([[DirectoryCreator()]]), tmp_path / "inside.pt")
    np.save(tmp_path / "s.npy", np.array([[DirectoryCreator()]]))
    with pytest.raises(InputError, match=r"could run code|type object"):
        read_bag(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("link_type", ["link", "soft link", "storage", "virtual"])
def test_hdf5_reads_no_other_file(tmp_path, link_type):
    other = str(save_h5(tmp_path / "other.h5", features=make_features()))
    with h5py.File(tmp_path / "s.h5", "w") as file:
        if link_type == "storage":
            file.create_dataset("features", (6, 8), "u1", external=[(other, 0, 48)])
        elif link_type == "virtual":
            layout = h5py.VirtualLayout((6, 8), "f4")
            layout[:] = h5py.VirtualSource(other, "features", (6, 8))
            file.create_virtual_dataset("features", layout)
        else:
            file["external"] = link = h5py.ExternalLink(other, "features")
            file["features"] = link if link_type == "link" else h5py.SoftLink("/external")
    with pytest.raises(InputError, match="only links"):
        read_bag(tmp_path / "s.h5")


def test_real_clam_and_dyko_files_are_read(data_directory):
    clam = data_directory / "peer-files/clam"
    h5, pt = (read_bag(clam / f"{kind}_files/C3L-03262-22.{kind}") for kind in ("h5", "pt"))
    assert np.array_equal(h5.features, pt.features)
    assert (h5.features.shape, h5.effective_tile_side, h5.coords[0].tolist()) == (
        (195, 1024),
        256,
        [5937, 6550],
    )
    assert read_bag(data_directory / "peer-files/dyko/text_embeddings_NSCLC.pt").features.shape == (1000, 768)
    with pytest.raises(InputError, match="coordinates only"):
        read_bag(next((clam / "patches").iterdir()))
