"""Drawing and geometry primitives for synthetic tissue. Lengths are in pixels."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dyko.slides.regions import Points
from dyko.slides.slide import Color, Mask, RGBImage

MASK_DOWNSAMPLE = 4  # canvas pixels per pixel of a mask or a noise field
GLASS_COLOR = (244, 243, 246)


class Canvas:
    """An RGB image and its random generator. The pixels depend on the order of the calls that use `rng`."""

    def __init__(self, width: int, height: int, rng: np.random.Generator) -> None:
        self.rng, self.size = rng, (width, height)
        self.pixels: RGBImage = np.full((height, width, 3), GLASS_COLOR, np.uint8)
        self.full_mask: Mask = np.ones((height // MASK_DOWNSAMPLE, width // MASK_DOWNSAMPLE), np.bool_)

    def generate_noise(self, scale: float, downsample: int = MASK_DOWNSAMPLE) -> NDArray[np.float32]:
        """Return a smooth random field of about unit variance, with a correlation length of `scale`."""
        width, height = self.size
        knots = self.rng.standard_normal((int(height / scale) + 2, int(width / scale) + 2), np.float32)
        field = cv2.resize(knots, (width // downsample, height // downsample), interpolation=cv2.INTER_CUBIC)
        return np.asarray(field, np.float32)

    def generate_blob(self, center: ArrayLike, radii: ArrayLike, roughness: float) -> Mask:
        """Return the mask of an ellipse of `radii` at `center`, with noise of `roughness` on its boundary."""
        rows, columns = np.indices(list(self.full_mask.shape), sparse=True)
        x, y = np.divide(center, MASK_DOWNSAMPLE)
        radius_x, radius_y = np.broadcast_to(np.divide(radii, MASK_DOWNSAMPLE), 2)
        scale = MASK_DOWNSAMPLE * min(radius_x, radius_y)
        noise = self.generate_noise(scale * 0.8) + 0.35 * self.generate_noise(scale * 0.25)
        return np.asarray(np.hypot((columns - x) / radius_x, (rows - y) / radius_y) + roughness * noise < 1)

    def scatter_points(self, mask: Mask, spacing: float, jitter: float = 0.4) -> Points:
        """Return the shuffled points in `mask` of a hexagonal grid of `spacing`, displaced by `jitter`."""
        columns, rows = np.meshgrid(*(np.arange(-2, side / spacing / 0.87 + 2) for side in self.size))
        points = np.stack([columns + rows % 2 / 2, rows * 0.87], -1).reshape(-1, 2)
        points = spacing * (points + self.rng.random(2) + self.rng.uniform(-jitter, jitter, points.shape))
        points = points[((points >= 0) & (points < np.subtract(self.size, 1))).all(1)]
        return np.asarray(self.rng.permutation(points[sample_field(mask, points)]))

    def generate_cells(self, mask: Mask, spacing: float, scale: float) -> list[Points]:
        """Return the smoothed Voronoi cells of `spacing` in `mask`, each resized by `scale`."""
        subdivision = cv2.Subdiv2D((0, 0, *self.size))
        sites = self.scatter_points(self.full_mask, spacing, 0.33).astype(np.float32)
        subdivision.insert(sites)  # type: ignore[call-overload]
        return [
            scale_polygon(_smooth_polygon(np.asarray(vertices, np.float64)), scale)
            for vertices, site in zip(*subdivision.getVoronoiFacetList([]), strict=True)
            if np.abs(np.subtract(vertices, site)).max() < 1.2 * spacing
            and sample_field(mask, np.asarray(site))
        ]

    def fill_polygons(self, polygons: list[Points], color: Color) -> None:
        for polygon in polygons:
            cv2.fillPoly(self.pixels, [polygon.round().astype(np.int32)], color)

    def draw_polylines(
        self, polylines: Iterable[Points], color: Color, thickness: int, *, closed: bool = False
    ) -> None:
        rounded = [polyline.round().astype(np.int32) for polyline in polylines]
        cv2.polylines(self.pixels, rounded, closed, color, thickness)

    def draw_ellipses(
        self, centers: Points, radii: tuple[float, float], color: Color, angles: NDArray[Any] | None = None
    ) -> None:
        """Draw ellipses at `centers`, varying `radii` and `color`, at `angles` in radians or at random."""
        count = len(centers)
        sizes = 2 * np.multiply(radii, self.rng.lognormal(0, 0.14, (count, 1)))
        degrees = np.degrees(self.rng.uniform(0, np.pi, count) if angles is None else angles)
        shades = color + (255 - np.array(color)) * self.rng.uniform(-0.16, 0.16, (count, 1))
        for *box, shade in zip(*(array.tolist() for array in (centers, sizes, degrees, shades)), strict=True):
            cv2.ellipse(self.pixels, tuple(box), shade, cv2.FILLED)

    def render_image(self) -> RGBImage:
        """Return the pixels with a slight warp, texture noise and a random stain intensity."""
        rows, columns = np.indices(list(self.pixels.shape[:2]), np.float32, sparse=True)
        x, y = (axis + 1.5 * self.generate_noise(14, 1) for axis in (columns, rows))
        warped = cv2.remap(self.pixels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        texture = 1 + 0.13 * self.generate_noise(2.5, 1) + 0.05 * self.generate_noise(60, 1)
        max_value = max(GLASS_COLOR)
        stain = cv2.subtract(np.full_like(warped, max_value), warped)
        gains = self.rng.uniform(0.94, 1.06) * self.rng.uniform(0.97, 1.03, 3)
        stain = cv2.multiply(
            stain, cv2.merge([texture * np.float32(gain) for gain in gains]), dtype=cv2.CV_8U
        )
        return np.asarray(cv2.GaussianBlur(max_value - np.minimum(stain, max_value), (3, 3), 0.7), np.uint8)


def sample_field(field: NDArray[Any], points: Points) -> NDArray[Any]:
    """Return the values of `field`, a mask or a noise field, at `points`."""
    indices = np.clip(points // MASK_DOWNSAMPLE, 0, np.subtract(field.shape[::-1], 1)).astype(int)
    return np.asarray(field[indices[..., 1], indices[..., 0]])


def erode_mask(mask: Mask, distance: float) -> Mask:
    return np.asarray(cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3) > distance / MASK_DOWNSAMPLE)


def find_contours(mask: Mask) -> list[Points]:
    """Return the exterior contours of `mask`, in canvas pixels."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)
    return [
        (np.asarray(contour, np.float64)[:, 0] + 0.5) * MASK_DOWNSAMPLE
        for contour in contours
        if len(contour) > 2
    ]


def sample_perimeter(polygon: Points, spacing: float) -> tuple[Points, NDArray[np.float64]]:
    """Return points at intervals of `spacing` along `polygon`, and their angles around its center."""
    ring = np.vstack([polygon, polygon[:1]])
    arc_lengths = np.append(0, np.hypot(*np.diff(ring, axis=0).T).cumsum())
    steps = np.arange(0, arc_lengths[-1] - spacing / 2, spacing)
    points = np.stack([np.interp(steps, arc_lengths, axis) for axis in ring.T], 1)
    x, y = (points - polygon.mean(0)).T
    return points, np.arctan2(y, x)


def scale_polygon(polygon: Points, factor: float) -> Points:
    """Scale `polygon` by `factor` around its center."""
    return np.asarray(polygon.mean(0) + factor * (polygon - polygon.mean(0)))


def _smooth_polygon(polygon: Points) -> Points:
    """Apply three iterations of Chaikin's corner cutting to `polygon`."""
    for _ in range(3):
        next_vertices = np.roll(polygon, -1, 0)
        polygon = np.stack([3 * polygon + next_vertices, polygon + 3 * next_vertices], 1).reshape(-1, 2) / 4
    return polygon
