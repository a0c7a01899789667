"""The docs' examples run and print what the docs say, and their links lead somewhere."""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import traceback
from contextlib import chdir, redirect_stdout
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"(?<![\w.])(\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)")


def agrees(documented, printed):
    """The same lines of words. Numbers may differ by one in their third digit.

    A last line of … stands for whatever follows.
    """
    if documented.endswith("\n…\n"):
        documented = documented.removesuffix("…\n")
        printed = "\n".join(printed.splitlines()[: documented.count("\n")])

    def pieces(text):
        lines = (" ".join(line.split()) for line in re.sub("─+", "─", text).strip().splitlines())
        return NUMBER.split("\n".join(lines))

    def close(*texts):
        one, other = (Decimal(text.replace(",", "")) for text in texts)
        return abs(one - other) <= Decimal(10) ** (min(one, other).adjusted() - 2)

    one, other = pieces(documented), pieces(printed)
    return one[::2] == other[::2] and all(map(close, one[1::2], other[1::2]))


def run_page(page):
    """Its Python blocks and `$` lines, in order, in the current folder."""
    import keras

    from gradscope.cli import main

    keras.backend.clear_session()  # so that layers are named as in a new process
    sys.modules.pop("sample_models.failing.program", None)  # an earlier page has trained its model
    names = {"__name__": "__main__"}
    programs = {
        "gradscope": partial(main.main, standalone_mode=False),
        "cd": lambda arguments: os.chdir(*arguments),
        "python": lambda arguments: not runpy.run_path(*arguments),
    }
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        commands = r"^\$ (.*)\n((?:(?!\$ ).*\n)*)"
        for line, documented in re.findall(commands, block.replace("\\\n", " "), re.M):
            program, *arguments = shlex.split(line, comments=True)
            with redirect_stdout(io.StringIO()) as output:
                status = programs[program](arguments)
            assert not status, line
            printed = output.getvalue()
            assert not documented.strip() or agrees(documented, printed), f"{line}\n{printed}"


def run_pages(pages):
    """Gives the failures, each under its page's name."""
    sys.path.insert(0, str(ROOT))  # a page imports from sample_models
    for page in pages:
        shutil.copytree(ROOT / "sample_models", (folder := Path(page.stem)) / "sample_models")
        try:
            with chdir(folder):
                run_page(page)
        except Exception:
            yield f"{page.name}: {traceback.format_exc(limit=-3)}"


def test_commands_fit_a_screen():
    blocks = (
        re.findall(r"^```(?:console|sh)\n(.*?)^```", p.read_text(), re.M | re.S) for p in PAGES
    )
    lines = [line for page in blocks for block in page for line in block.splitlines()]
    assert 0 < max(map(len, lines)) <= 100


def test_examples_run_and_print_what_the_docs_say(tmp_path):
    # One process for all pages, as importing TensorFlow takes longer than most of them.
    # Ray and Keras write their settings at home.
    environment = os.environ | {"HOME": str(tmp_path), "COLUMNS": "100"}
    command = [sys.executable, __file__, *PAGES]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("w1   0.1844  1,553\n", True),
        ("w1 0.187 1,552", False),
        ("w1 -0.1843 1,552", False),
        ("w2 0.1843 1,552", False),
        ("w1 0.1843", False),
    ],
)
def test_only_spaces_and_last_digits_may_differ(printed, same):
    assert agrees("w1 0.1843 1,552", printed) == same
    assert agrees("w1 0.1843 1,552\n…\n", f"{printed}\nmore") == same
    assert not agrees("w1 0.1843 1,552\n", f"{printed}\nmore")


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


if __name__ == "__main__":
    sys.exit("\n".join(run_pages(map(Path, sys.argv[1:]))) or 0)
