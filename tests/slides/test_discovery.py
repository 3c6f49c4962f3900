import os

import pytest
from pydicom import dcmread

from dyko.core.errors import InputError
from dyko.slides.discovery import find_slides
from dyko.slides.fingerprint import compute_fingerprint
from dyko.slides.opening import open_slide
from tests.slides.slide_files import make_tissue, save_dicom, save_ome_zarr


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def test_slides_are_found_recursively_without_their_associated_files(tmp_path):
    slides = ["001.SVS", "a/b/c.1.ndpi", "d.ome.tiff", "e.mrxs", "f.vms", "g.isyntax", "no_label.png"]
    other_files = [
        "._001.svs",
        "001_label.jpg",
        "001-macro.png",
        "e/Data0000.dat",
        "f0.jpg",
        "previews/x.jpg",
        "l.csv",
    ]
    create_files(tmp_path, *slides, *other_files)
    (tmp_path / "f.vms").write_text("[Virtual Microscope Specimen]\nImageFile=f0.jpg\n")
    expected_ids = ["001", "c.1", "d", "e", "f", "g", "no_label"]
    assert find_slides(tmp_path) == {
        slide_id: tmp_path / name for slide_id, name in zip(expected_ids, slides, strict=True)
    }


def test_duplicate_slide_ids_are_rejected(tmp_path):
    create_files(tmp_path, "a/x.svs", "b/x.ndpi")
    with pytest.raises(InputError, match=r"x\.svs and .*x\.ndpi"):
        find_slides(tmp_path)


def test_unreadable_original_and_preview_give_way_to_the_readable_slide(tmp_path):
    create_files(tmp_path, "a.vsi", "a.tif", "raw/b.isyntax", "b.ome.tif", "c.vsi", "d.svs", "d.jpg")
    create_files(tmp_path, "e.svs", "e.zarr/zarr.json")  # an analysis tool's store
    names = {slide_id: file.name for slide_id, file in find_slides(tmp_path).items()}
    assert names == {"a": "a.tif", "b": "b.ome.tif", "c": "c.vsi", "d": "d.svs", "e": "e.svs"}


def test_inputs_that_cannot_be_opened_are_listed_and_name_the_cause(tmp_path):
    (tmp_path / "batch 2").symlink_to(tmp_path / "unmounted")
    (tmp_path / "link.svs").symlink_to(tmp_path / "moved.svs")
    os.mkfifo(tmp_path / "pipe.svs")
    slides = find_slides(tmp_path)
    causes = {"batch 2": "link to .*unmounted", "link": "link to .*moved", "pipe": "not a regular file"}
    assert list(slides) == list(causes)
    for slide_id, cause in causes.items():
        for function in (compute_fingerprint, open_slide):
            with pytest.raises(InputError, match=cause):
                function(slides[slide_id])


def test_exported_dicom_media_are_named_after_their_cases(tmp_path):
    for case in ("case-1", "case-2"):
        path = save_dicom(tmp_path / case / "DICOM", make_tissue(64, 64), ("IM1", "IM2"), seed=case)
        index = dcmread(path)
        del index.SeriesInstanceUID
        index.save_as(tmp_path / case / "DICOMDIR")
    assert find_slides(tmp_path) == {case: tmp_path / case / "DICOM/IM1" for case in ("case-1", "case-2")}
    save_dicom(tmp_path / "copy/DICOM", make_tissue(64, 64), ("IM1", "IM2"), seed="case-1")
    with pytest.raises(InputError, match="slide id"):
        find_slides(tmp_path)


def test_ome_zarr_store_is_one_slide_with_a_content_fingerprint(tmp_path):
    for name, seed in [("a.ome.zarr", 0), ("b.zarr", 0), ("c.zarr", 1)]:
        save_ome_zarr(tmp_path / name, make_tissue(64, 64, seed))
    create_files(tmp_path, "20x_256px/patch_images/a/000000_x0_y0.png")  # TRIDENT's tiles
    fingerprints = {slide_id: compute_fingerprint(path) for slide_id, path in find_slides(tmp_path).items()}
    assert list(fingerprints) == ["a", "b", "c"]
    assert fingerprints["a"] == fingerprints["b"] != fingerprints["c"]


def test_a_dicom_series_is_one_slide(tmp_path):
    pixels = make_tissue(64, 64)
    save_dicom(tmp_path / "case 1", pixels, ("1.2.30", "1.2.31"))
    save_dicom(tmp_path / "flat", pixels, ("b.dcm", "a.dcm"), seed="one")
    save_dicom(tmp_path / "flat", pixels, ("c.dcm", "d.dcm"), seed="two")
    create_files(tmp_path, "flat/broken.dcm")
    assert list(find_slides(tmp_path)) == ["b", "broken", "c", "case 1"]
    assert find_slides(tmp_path / "flat/a.dcm") == {"b": tmp_path / "flat/b.dcm"}
    assert compute_fingerprint(tmp_path / "flat/a.dcm") != compute_fingerprint(tmp_path / "flat/c.dcm")
