"""Makes docs/report.png from the LeNet-5 sample. Needs playwright, pillow and chromium on PATH."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import gradscope

DOCS = Path(__file__).parent
SAMPLE = DOCS.parent / "sample_models" / "lenet5"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# The picture is an excerpt: each result's first sections, and one row of cards.
EXCERPT = """
    #result-1 section:nth-of-type(n+3), #result-1 ~ article section:nth-of-type(n+2),
    .card:nth-child(n+9), .explained:nth-child(n+5), #result-1 ~ article > :is(h2, p),
    details, footer { display: none }
    #result-1 ~ article h3 { margin-top: 0; padding-top: 0; border: 0 }
"""


def main():
    model, data = SAMPLE / "model.keras", SAMPLE / "data.npz"
    results = [
        gradscope.per_example(model, data, store="norms"),
        gradscope.rank(model, data),
        gradscope.input_gradients(
            model, data, method="integrated", of="class:predicted", slice="0:12"
        ),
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
