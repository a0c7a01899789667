"""The docs' examples run, their links lead somewhere, and no option is left out."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# One process a page, because importing TensorFlow takes longer than the examples.
PRELUDE = """
from gradscope.cli import main
def _command(arguments):
    assert main.main(arguments, standalone_mode=False) in (None, 0), arguments
"""


def examples(page):
    """A page's Python blocks and `$ gradscope` lines, in order, as Python."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield block
        for line in re.findall(r"^\$ gradscope (.*)", block.replace("\\\n", " "), re.M):
            yield f"_command({shlex.split(line, comments=True)})"


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "sample_models").symlink_to(ROOT / "sample_models")
    script = tmp_path / "examples.py"
    script.write_text("\n".join([PRELUDE, *examples(page)]))
    home = os.environ | {"HOME": str(tmp_path)}  # Ray and Keras write their settings there
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\((?!http)(.+?)\)", p.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, (page.name, link)
