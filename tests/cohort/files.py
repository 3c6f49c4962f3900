"""Feature files in the layouts of CLAM, TRIDENT and STAMP."""

import h5py
import numpy as np


def make_features(tile_count=6, feature_dim=8, seed=0):
    return np.random.default_rng(seed).standard_normal((tile_count, feature_dim), dtype=np.float32)


def make_coords(tile_count=6, stride=256):
    return np.stack([np.arange(tile_count) % 3, np.arange(tile_count) // 3], 1) * stride


def save_h5(path, root_attributes=(), dataset_attributes=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(root_attributes)
        for name, values in datasets.items():
            chunk_shape = (1, *values.shape[1:]) if values.size and name != "feats" else None
            file.create_dataset(name, data=values, chunks=chunk_shape).attrs.update(
                dict(dataset_attributes).get(name, {})
            )
    return path


def save_trident(path, features, encoder="uni_v1", magnification=20):
    tiling = {"patch_size": 256, "patch_size_level0": 512, "target_magnification": magnification}
    attributes = {"features": {"encoder": encoder}, "coords": tiling}
    return save_h5(
        path, dataset_attributes=attributes, features=features, coords=make_coords(len(features), 512)
    )


def save_stamp(path, features, feature_type="tile"):
    root_attributes = {"extractor": "ctranspath", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}
    coords = make_coords(len(features)).astype(np.float32)
    return save_h5(
        path, root_attributes | {"feat_type": feature_type}, feats=features.astype(np.float16), coords=coords
    )


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
