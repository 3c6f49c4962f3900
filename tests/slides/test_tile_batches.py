"""Batched reading against OpenSlide and Pillow, on each device."""

import numpy as np
import pytest
import simplejpeg
import torch
from openslide import OpenSlide
from PIL import Image

from dyko.core.streams import CUDA_PIPELINE_VARIABLE
from dyko.slides import tile_batches
from dyko.slides.opening import open_slide
from dyko.slides.tile_batches import read_batches
from dyko.slides.tile_pixels import Canvas
from dyko.slides.tiling import TileGrid
from tests.devices import on_each_device
from tests.slides.slide_files import corrupt_blocks, make_tissue, save_png, save_svs, save_tiff


@pytest.fixture(autouse=True)
def _configure_reading(monkeypatch):
    monkeypatch.setattr(tile_batches, "CANVAS_PX", 300)
    monkeypatch.setenv(CUDA_PIPELINE_VARIABLE, "1")


def make_grid(coords, side_px, tile_px):
    return TileGrid(np.array(coords), side_px, tile_px, len(coords), np.zeros((1, 1, 3), np.uint8))


def read_tiles(path, grid, device):
    """Return the tiles by index, and the number of corrupt tiles."""
    with open_slide(path) as slide:
        batches = list(read_batches(slide, grid, 7, 3, device))
    assert sum(batch.planned_count for batch in batches) == len(grid.coords)
    pairs = (zip(batch.indices.tolist(), batch.tiles.cpu().numpy(), strict=True) for batch in batches)
    return {index: tile for pair in pairs for index, tile in pair}, sum(b.corrupt_count for b in batches)


@on_each_device
@pytest.mark.parametrize("save", [save_svs, save_png])
@pytest.mark.parametrize(("side_px", "tile_px"), [(90, 90), (90, 79), (90, 96), (160, 80), (183, 80)])
def test_tiles_match_pillow(tmp_path, device, save, side_px, tile_px):
    pixels = make_tissue(500, 700) + np.random.default_rng(0).integers(0, 9, (500, 700, 1), np.uint8)
    path = save(tmp_path / ("a.png" if save is save_png else "a.svs"), pixels)
    stored = Image.open(path) if save is save_png else OpenSlide(path).read_region((0, 0), 0, (700, 500))
    padded = Image.new("RGB", (1000, 1000), "white")
    padded.paste(stored.convert("RGB"))
    coords = np.random.default_rng(1).integers(0, (690, 490), (40, 2))  # some extend past the edges
    tiles, corrupt_count = read_tiles(path, make_grid(coords, side_px, tile_px), device)
    assert (sorted(tiles), corrupt_count) == (list(range(40)), 0)
    for index, (x, y) in enumerate(coords.tolist()):
        expected = padded.crop((x, y, x + side_px, y + side_px)).resize((tile_px, tile_px))
        errors = abs(tiles[index].astype(int) - np.asarray(expected))
        assert errors.max() <= (0 if side_px == tile_px else 2)
        assert errors.mean() < 0.25


@on_each_device
def test_exactly_the_tiles_on_a_corrupt_block_are_omitted(tmp_path, device):
    path = save_tiff(tmp_path / "a.tif", make_tissue(512, 512))
    corrupt_blocks(path, [5])  # from 128 to 256 on both axes
    coords = [(x, y) for y in (28, 29, 255, 256) for x in (28, 29, 255, 256)]
    tiles, corrupt_count = read_tiles(path, make_grid(coords, 100, 64), device)
    assert (set(range(16)) - set(tiles), corrupt_count) == ({5, 6, 9, 10}, 4)


@on_each_device
def test_unscanned_tiles_are_omitted_but_not_counted_as_corrupt(tmp_path, device):
    pixels = make_tissue(128, 384)
    pixels[:, 128:] = 255
    pixels[60:64, 300:304, 2] = 200
    path = save_tiff(tmp_path / "a.tif", pixels, compression="zlib")
    tiles, corrupt_count = read_tiles(path, make_grid([(0, 0), (128, 0), (256, 0)], 128, 112), device)
    assert (sorted(tiles), corrupt_count) == ([0, 2], 0)


@pytest.mark.parametrize(("tile_px", "block_px"), [(128, 128), (64, 64), (32, 32)])
def test_blocks_are_decoded_once_at_twice_the_tile_resolution(tmp_path, monkeypatch, tile_px, block_px):
    path = save_tiff(tmp_path / "a.tif", make_tissue(768, 768), levels=(1,))
    grid = make_grid([(x, y) for y in (0, 200, 456) for x in (0, 200, 456)], 256, tile_px)
    blocks, decode = [], simplejpeg.decode_jpeg
    with open_slide(path) as slide:
        monkeypatch.setattr(
            simplejpeg,
            "decode_jpeg",
            lambda *args, **kwargs: blocks.append(decode(*args, **kwargs)) or blocks[-1],
        )
        list(read_batches(slide, grid, 2, 4))
    assert [block.shape for block in blocks] == [(block_px, block_px, 3)] * 36


@on_each_device
def test_batch_is_read_on_the_host_after_out_of_memory(tmp_path, monkeypatch, device):
    path, grid = save_svs(tmp_path / "a.svs", make_tissue(200, 200)), make_grid([(5, 7)], 100, 80)
    expected, _ = read_tiles(path, grid, torch.device("cpu"))
    devices, crop_tiles = [], Canvas.crop_tiles

    def fail_once(canvas, device):
        devices.append(device.type)
        if len(devices) == 1:
            raise torch.OutOfMemoryError
        return crop_tiles(canvas, device)

    monkeypatch.setattr(Canvas, "crop_tiles", fail_once)
    assert np.array_equal(read_tiles(path, grid, device)[0][0], expected[0])
    assert devices == [device.type, "cpu"]
