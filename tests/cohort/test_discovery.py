import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyko.cohort.discovery import find_feature_files, walk_files
from dyko.cohort.ids import encode_file_stem
from dyko.core.errors import InputError
from tests.cohort.files import (
    create_empty_files,
    make_coords,
    make_features,
    save_h5,
    save_stamp,
    save_trident,
)


def test_trident_output_is_discovered(tmp_path):
    job_directory = tmp_path / "20x_256px_0px_overlap"
    feature_path = save_trident(job_directory / "features_uni_v1/a.h5", make_features())
    save_h5(job_directory / "patches/a_patches.h5", coords=make_coords())
    save_h5(job_directory / "slide_features_titan/a.h5", features=make_features()[0])
    create_empty_files(
        tmp_path,
        "thumbnails/a.jpg",
        "contours/a.jpg",
        f"{job_directory.name}/visualization/a.jpg",
        ".x.partial",
    )
    assert find_feature_files(tmp_path) == {"a": feature_path}
    assert {file.suffix for file in walk_files(tmp_path)} == {".h5"}
    save_trident(job_directory / "features_virchow/a.h5", make_features(), "virchow")
    with pytest.raises(InputError, match=r"(?s)several feature sets.*features_uni_v1.*features_virchow"):
        find_feature_files(tmp_path)


def test_stamp_output_is_discovered(tmp_path):
    feature_path = save_stamp(tmp_path / "ctranspath-0123abcd/site/a.h5", make_features())
    save_stamp(tmp_path / "chief-slide/a.h5", make_features(1), "slide")
    create_empty_files(feature_path.parent, "a.jpg")
    assert find_feature_files(tmp_path) == {"a": feature_path}
    assert {file.suffix for file in walk_files(tmp_path)} == {".h5"}


def test_a_jpeg_beside_other_features_may_be_the_slide(tmp_path):
    save_trident(tmp_path / "a.h5", make_features())
    create_empty_files(tmp_path, "a.jpg")
    assert [file.name for file in walk_files(tmp_path)] == ["a.h5", "a.jpg"]


def test_clam_bags_without_an_hdf5_copy_are_kept(tmp_path):
    feature_path = save_h5(tmp_path / "h5_files/a.h5", features=make_features())
    create_empty_files(tmp_path, "pt_files/a.pt", "pt_files/b.pt", "masks/a.jpg")
    assert find_feature_files(tmp_path) == {"a": feature_path, "b": tmp_path / "pt_files/b.pt"}


def test_coordinate_files_are_rejected_only_without_slides(tmp_path):
    save_h5(tmp_path / "patches/a.h5", coords=make_coords())
    with pytest.raises(InputError, match="coordinates only"):
        find_feature_files(tmp_path)
    create_empty_files(tmp_path, "a.svs")
    assert find_feature_files(tmp_path) == {}


def test_class_directories_are_one_set_with_unique_ids(tmp_path):
    for name in ("x/b", "y/a"):
        save_trident(tmp_path / f"{name}.h5", make_features())
    (tmp_path / "x/loop").symlink_to(tmp_path)
    assert list(find_feature_files(tmp_path)) == ["a", "b"]
    save_trident(tmp_path / "x/a.h5", make_features())
    with pytest.raises(InputError, match=r"x/a\.h5 and .*y/a\.h5"):
        find_feature_files(tmp_path)


@given(st.sets(st.text("./\\:%2Ea", max_size=4), max_size=30))
def test_file_stems_are_safe_and_distinct(ids):
    stems = {encode_file_stem(slide_id) for slide_id in ids}
    assert len(stems) == len(ids)
    assert all(stem and stem[0] != "." and not set(stem) & set("/\\:") for stem in stems)
