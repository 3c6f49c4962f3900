"""Decide whether the resolution that a slide stores is plausible."""

from collections.abc import Sequence
from math import isclose

MIN_MPP, MAX_MPP = 0.02, 100.0  # of a value that the user gives
MIN_STORED_MPP = 0.07  # a 100× oil objective gives about 0.1, and finer sampling resolves nothing more
MAX_DPI_TAG_MPP = 10.0  # ordinary images store a print resolution: 2400 dpi is 10.6 µm per pixel
MAX_GLASS_MM = (80, 110)  # a standard slide is 26 × 76 mm, and a whole mount 52 × 76 mm
# Objective power times µm per pixel is about 10 (0.5 at 20×), and 5 to 20 across cameras.
MIN_SENSOR_PIXEL_UM, MAX_SENSOR_PIXEL_UM = 2.5, 42.0
UM_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}


def find_resolution_problem(
    mpp_xy: Sequence[float], size_px: Sequence[int], max_mpp: float, objective_power: float | None
) -> str | None:
    """Describe why a stored resolution cannot be used, as a predicate of the slide.

    Args:
        mpp_xy: The stored µm per pixel in x and y, or 0 if there is none.
        size_px: The width and height of the scanned area.
        max_mpp: The largest value that the format's tag can plausibly hold.
        objective_power: The stored magnification, if there is one.

    Returns:
        The description, or None if the resolution is plausible.
    """
    x, y = mpp_xy
    if not 0 < x <= max_mpp:
        return "stores no plausible resolution"
    prefix = f"stores an implausible resolution of {x:.3g} µm per pixel"
    if not isclose(x, y, rel_tol=0.05):
        return f"{prefix} in x and {y:.3g} in y"
    if x < MIN_STORED_MPP:
        return f"{prefix}, finer than a light microscope's"
    short_mm, long_mm = sorted(length * x / 1000 for length in size_px)
    if short_mm > MAX_GLASS_MM[0] or long_mm > MAX_GLASS_MM[1]:
        return f"{prefix}, at which it spans {long_mm:.0f} × {short_mm:.0f} mm"
    if objective_power and not MIN_SENSOR_PIXEL_UM <= objective_power * x <= MAX_SENSOR_PIXEL_UM:
        return f"{prefix} for its {objective_power:g}× objective"
    return None
