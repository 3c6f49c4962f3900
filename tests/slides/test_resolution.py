import pytest

from dyko.slides.opening import open_slide
from dyko.slides.resolution import MAX_MPP, find_resolution_problem
from dyko.slides.slide import UnsupportedSlideError
from dyko.slides.tiling import TilingConfig, plan_tiles
from tests.slides.slide_files import make_tissue, save_svs, save_tiff

PIXELS = make_tissue(256, 256)


@pytest.mark.parametrize(
    ("save", "mpp"), [(save_tiff, 0.0499), (save_tiff, 0.025), (save_svs, 0.1), (save_svs, 4.99)]
)
def test_tenfold_resolution_is_rejected_until_it_is_given(tmp_path, save, mpp):
    path = save(tmp_path / "a.tif", PIXELS, mpp)
    with (
        open_slide(path) as slide,
        pytest.raises(UnsupportedSlideError, match=f"implausible.* {mpp} .*`mpp`"),
    ):
        plan_tiles(slide, TilingConfig(12, 16))
    with open_slide(path, 0.5) as slide:
        assert len(plan_tiles(slide, TilingConfig(32, 64)).coords) == 16


def test_plausible_resolution_is_replaced_only_on_request(tmp_path):
    path = save_svs(tmp_path / "a.svs", PIXELS, 0.5)
    with open_slide(path, 0.25) as slide, open_slide(path, 0.25, override_mpp=True) as overridden:
        assert (slide.mpp, overridden.mpp, overridden.stored_mpp) == (0.5, 0.25, 0.5)


@pytest.mark.parametrize(
    ("mpp", "size", "power", "is_plausible"),
    [
        (0.25, (200_000, 100_000), 40, True),
        (0.25, (100_000, 80_000), 20, True),  # a 2× coupler
        (0.09, (50_000, 50_000), 100, True),
        (0.5, (150_000, 104_000), None, True),  # a whole mount
        (2.5, (100_000, 80_000), None, False),
        (2.5, (4000, 4000), 40, False),
    ],
)
def test_resolution_must_fit_the_glass_and_the_objective(mpp, size, power, is_plausible):
    assert (find_resolution_problem((mpp, mpp), size, MAX_MPP, power) is None) == is_plausible
