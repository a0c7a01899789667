"""Makes docs/report.png from the sample models. Needs playwright, and chromium on PATH."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import gradscope

DOCS = Path(__file__).parent
SAMPLES = DOCS.parent / "sample_models"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# The picture is an excerpt: each result's first section, and one row of cards.
EXCERPT = """
    article section:nth-of-type(n+2), .explained:nth-child(n+4), article > p, h3,
    details, footer { display: none }
"""


def main():
    def files(folder, data):
        return SAMPLES / folder / "model.keras", SAMPLES / folder / data

    why = {"method": "integrated", "of": "class:predicted"}
    results = [
        gradscope.input_gradients(
            *files("penguins", "data.csv"), id="bird", rows=[200, 295], baseline="mean", **why
        ),
        gradscope.intermediate(*files("digits", "images/test"), rows="wrong", gradcam=True),
        gradscope.input_gradients(*files("reviews", "data.csv"), rows=[1, 5], **why),
        gradscope.per_example(*files("lenet5", "data.npz"), store="norms", weights="*.kernel"),
    ]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = gradscope.report(results, Path(folder, "report.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        page.add_style_tag(content=EXCERPT)
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(
        DOCS / "report.png", optimize=True
    )


if __name__ == "__main__":
    main()
