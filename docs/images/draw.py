"""Regenerate this directory's images from the demo's output: `python -m docs.images.draw dyko-demo`."""

import sys
import tempfile
from io import BytesIO
from pathlib import Path

import pyvips
from PIL import Image, ImageDraw, ImageFont

import dyko
from tests.browser import open_browser

IMAGE_DIRECTORY = Path(__file__).parent
PAGE_WIDTH_PX, PANEL_PX, CAPTION_PX = 1300, 300, 60


def save_png(image: Image.Image, name: str) -> None:
    pyvips.Image.new_from_array(image.convert("RGB")).pngsave(
        IMAGE_DIRECTORY / name, palette=True, dither=0.3, compression=9
    )


def draw_explanation(page) -> Image.Image:
    """Return a screenshot of the explanation in `page`, cropped above its top tiles."""
    bottom = page.locator(".top-tiles").first.bounding_box()["y"] - 20
    return Image.open(BytesIO(page.screenshot())).crop((0, 0, PAGE_WIDTH_PX, bottom))


def draw_drift(page, demo_directory: Path, output_directory: Path) -> Image.Image:
    """Return the drift plots of `dyko-paper`, with and without the consistency loss."""
    features, labels, bank = (demo_directory / name for name in ("features", "training.csv", "bank.dyko"))
    image = Image.new("RGB", (2 * PANEL_PX, PANEL_PX + CAPTION_PX), "white")
    for index, weight in enumerate((1, 0)):
        options = {"method": "dyko-paper", "concepts": bank, "settings": {"consistency": weight}}
        model = dyko.train(features, labels, output_directory / "model.dyko", **options)
        page.goto(dyko.explain(model, features, output_directory).page.as_uri())
        plot = Image.open(BytesIO(page.locator("#drift svg").screenshot()))
        image.paste(plot.resize((PANEL_PX - 10,) * 2), (index * PANEL_PX + 5, CAPTION_PX))
        cosine, distance, _ = page.locator("#drift .number").all_inner_texts()
        caption = f"dyko-paper, consistency={weight}\ncosine {cosine}, distance {distance}"
        ImageDraw.Draw(image).text((index * PANEL_PX + 8, 8), caption, "black", ImageFont.load_default(18))
    return image


def main(demo_directory: Path) -> None:
    with (
        open_browser(demo_directory / "explanations/drawn-12.html", PAGE_WIDTH_PX, 720) as session,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        save_png(draw_explanation(session.page), "demo.png")
        save_png(draw_drift(session.page, demo_directory, Path(output_directory)), "drift.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
