"""Draw four tissue types that imitate H&E-stained colon at 0.5 µm per pixel, and compose images from them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dyko.slides.regions import Points
from dyko.slides.slide import Mask, RGBImage
from dyko.synthetic.canvas import (
    GLASS_COLOR,
    MASK_DOWNSAMPLE,
    Canvas,
    erode_mask,
    find_contours,
    sample_field,
    sample_perimeter,
    scale_polygon,
)

NUCLEUS_COLOR = (84, 52, 132)
LESION_NAME = "carcinoma"
EXAMPLE_PX = 448


def draw_section(
    rng: np.random.Generator, width: int, height: int, *, has_lesion: bool
) -> tuple[RGBImage, list[Points]]:
    """Draw mucosa, stroma and fat. Return the pixels and, if `has_lesion`, the lesion's contours."""
    canvas = Canvas(width, height, rng)
    size = np.array([width, height])
    tissue = canvas.generate_blob(size / 2, size * (0.455, 0.44), 0.06)
    depth = _generate_depth_field(canvas)
    mucosa_depth, fat_depth = np.quantile(depth[tissue], (rng.uniform(0.35, 0.5), rng.uniform(0.75, 0.85)))
    lesion = ~canvas.full_mask
    if has_lesion:
        lesion = _generate_lesion_mask(canvas, tissue, height * rng.uniform(0.3, 0.33))
    normal_tissue = erode_mask(tissue & ~lesion, 30)
    _draw_stroma(canvas, tissue)
    _draw_glands(canvas, normal_tissue & (depth < mucosa_depth))
    _draw_fat(canvas, normal_tissue & (depth > fat_depth))
    _draw_carcinoma(canvas, lesion)
    return canvas.render_image(), find_contours(lesion)


def draw_example(rng: np.random.Generator, name: str) -> RGBImage:
    """Draw a square that contains only the tissue type `name`, a key of `TISSUE_RENDERERS`."""
    margin = 160  # cropped, since no cells are drawn at the canvas edge
    canvas = Canvas(EXAMPLE_PX + 2 * margin, EXAMPLE_PX + 2 * margin, rng)
    _draw_stroma(canvas, canvas.full_mask)
    TISSUE_RENDERERS[name](canvas, canvas.full_mask)
    return canvas.render_image()[margin:-margin, margin:-margin]


def _generate_depth_field(canvas: Canvas) -> NDArray[np.float64]:
    """Return a noisy linear gradient in a random direction, which orders the layers on `canvas`."""
    rows, columns = np.indices(list(canvas.full_mask.shape), sparse=True)
    angle = canvas.rng.uniform(0, 2 * np.pi)
    gradient = MASK_DOWNSAMPLE * (columns * np.cos(angle) + rows * np.sin(angle))
    return np.asarray(gradient + 130 * canvas.generate_noise(600))


def _generate_lesion_mask(canvas: Canvas, tissue: Mask, radius: float) -> Mask:
    center = canvas.rng.choice(np.argwhere(erode_mask(tissue, radius)))[::-1] * MASK_DOWNSAMPLE
    return canvas.generate_blob(center, radius * np.array([1.12, 0.9]), 0.12) & erode_mask(tissue, 20)


def _draw_stroma(canvas: Canvas, mask: Mask) -> None:
    """Fill `mask` with wavy collagen fibers, aligned spindle nuclei and a few small vessels."""
    canvas.fill_polygons(find_contours(mask), (232, 176, 206))
    orientation = (
        canvas.rng.uniform(0, np.pi) + 0.9 * canvas.generate_noise(700) + 0.3 * canvas.generate_noise(40)
    )
    interior = erode_mask(mask, 24)
    for color, spacing, thickness in (
        ((220, 138, 182), 26, 4),
        ((243, 224, 235), 30, 2),
        ((212, 122, 172), 34, 1),
    ):
        vertices = [canvas.scatter_points(interior, spacing)]
        for _ in range(8):
            angles = sample_field(orientation, vertices[-1])
            steps = 9 * np.stack([np.cos(angles), np.sin(angles)], 1)
            vertices.append(vertices[-1] + steps * sample_field(interior, vertices[-1])[:, None])
        canvas.draw_polylines(np.stack(vertices, 1), color, thickness)
    nuclei = canvas.scatter_points(interior, 52, 0.7)
    canvas.draw_ellipses(nuclei, (10, 2.8), (104, 62, 140), sample_field(orientation, nuclei))
    for center in canvas.scatter_points(erode_mask(mask, 60), 520, 0.7):
        angle = sample_field(orientation, center[None])
        canvas.draw_ellipses(center[None], (40, 24), (206, 118, 170), angle)
        canvas.draw_ellipses(center[None], (27, 13), GLASS_COLOR, angle)
        canvas.draw_ellipses(center + canvas.rng.normal(0, 6, (5, 2)), (6, 5), (214, 72, 108))


def _draw_glands(canvas: Canvas, mask: Mask) -> None:
    """Fill `mask` with crypts in cross-section: a ring of small basal nuclei, goblet cells and a lumen."""
    canvas.draw_ellipses(canvas.scatter_points(mask, 27, 0.7), (5, 4), NUCLEUS_COLOR)
    for crypt in canvas.generate_cells(erode_mask(mask, 40), 170, 0.84):
        canvas.fill_polygons([crypt], (196, 136, 192))
        canvas.draw_polylines([crypt], (238, 214, 230), 2, closed=True)
        for scale, spacing, radii, color in (
            (0.52, 17, (16, 8), (232, 218, 238)),
            (0.86, 10, (7.5, 4), NUCLEUS_COLOR),
        ):
            points, angles = sample_perimeter(scale_polygon(crypt, scale), spacing)
            canvas.draw_ellipses(points + canvas.rng.normal(0, 1.6, points.shape), radii, color, angles)
        canvas.fill_polygons([scale_polygon(crypt, 0.26)], (214, 156, 200))
        canvas.fill_polygons([scale_polygon(crypt, 0.18)], GLASS_COLOR)


def _draw_fat(canvas: Canvas, mask: Mask) -> None:
    """Fill `mask` with adipocytes, a third of which have a peripheral nucleus."""
    cells = canvas.generate_cells(erode_mask(mask, 30), 88, 0.95)
    canvas.fill_polygons(cells, (243, 238, 244))
    canvas.draw_ellipses(np.reshape([cell[0] for cell in cells[::3]], (-1, 2)), (6, 3), NUCLEUS_COLOR)


def _draw_carcinoma(canvas: Canvas, mask: Mask) -> None:
    """Fill `mask` with crowded large nuclei with nucleoli, around back-to-back lumens that contain debris."""
    canvas.fill_polygons(find_contours(mask), (198, 140, 192))
    nuclei = canvas.scatter_points(erode_mask(mask, 10), 25)
    angles = sample_field(2 * canvas.generate_noise(90), nuclei)
    canvas.draw_ellipses(nuclei, (13, 9), (100, 56, 140), angles)
    canvas.draw_ellipses(nuclei[::2], (9.5, 6), (164, 122, 188), angles[::2])
    canvas.draw_ellipses(nuclei[::2], (2.6, 2.4), (84, 28, 98))
    for gland in canvas.generate_cells(erode_mask(mask, 45), 135, 1):
        lumen = scale_polygon(gland, canvas.rng.uniform(0.15, 0.45))
        canvas.draw_polylines([lumen], (204, 134, 186), 14, closed=True)
        canvas.fill_polygons([lumen], (240, 230, 240))
        canvas.draw_ellipses(lumen.mean(0) + canvas.rng.normal(0, 6, (5, 2)), (5, 3), (212, 128, 172))


TISSUE_RENDERERS: dict[str, Callable[[Canvas, Mask], None]] = {
    "fibrous stroma": _draw_stroma,
    "normal glands": _draw_glands,
    "fat": _draw_fat,
    LESION_NAME: _draw_carcinoma,
}
