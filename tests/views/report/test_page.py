"""Pages in a real browser."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gradscope
from gradscope.store import Writer
from tests.views import results

SAMPLES = Path(__file__).parents[3] / "sample_models"
LENET, TEXT, TWO = (
    (SAMPLES / name / "model.keras", SAMPLES / name / "data.npz")
    for name in ("lenet5", "text_lstm", "two_inputs")
)
HOSTILE = '</svg></td>"><img src=x onerror=alert(1)><script>alert(1)</script>&amp; 权重 [b]'
PIXELS = """image => {
    const [width, height] = [image.naturalWidth, image.naturalHeight];
    const pen = new OffscreenCanvas(width, height).getContext("2d");
    pen.drawImage(image, 0, 0);
    return [width, height, [...pen.getImageData(0, 0, width, height).data]];
}"""


def pixels(image):
    width, height, values = image.evaluate(PIXELS)
    return np.reshape(values, (height, width, 4))[..., :3]


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, level=3, exact=True))


def written(command, arrays, described=(), records=(), path=None, **options):
    with Writer(path, rows=0, attrs={"command": command, "options": options}) as writer:
        for key, values in arrays.items():
            writer.put(key, values)
        for key, attributes in dict(described).items():
            writer.describe(key, **attributes)
        for name, value in dict(records).items():
            writer.record(name, value)
        return writer.commit()


def kept(name, x, group="samples"):
    rows = np.arange(len(x))
    return {(group, "position"): rows, (group, "index"): rows, (group, "x", name): x}


def test_rank_and_influence_show_the_right_digits(look):
    x = np.load(LENET[1])["x"]
    choice = {"slice": "100:140", "weights": "last"}
    ranked = gradscope.rank(*LENET, **choice)
    influence = gradscope.influence(*LENET, query=LENET[1], query_slice="3:4", top=2, **choice)
    page = look([ranked, influence])
    [query] = influence.records["queries"]
    for title, records in [
        ("Top examples", ranked.records["top"]),
        ("Influence", [query, *query["helps"], *query["hurts"]]),
    ]:
        cards = section(page, title).locator(".card").all()
        for card, record in zip(cards, records, strict=True):
            assert card.locator("b").inner_text() == f"row {record['row']}"
            digit = x[record["row"]] / x[record["row"]].max()
            assert np.abs(pixels(card.locator("img")) - 255 * digit).max() <= 1


@pytest.mark.parametrize(
    ("name", "files", "options", "selector", "count"),
    [
        ("aggregate", TWO, {"stats": True}, "h3:text('Distributions')", 1),
        ("per_example", LENET, {"store": "compact", "slice": "0:8"}, "#dots use", 10),
        ("intermediate", LENET, {"gradcam": True, "slice": "5:8"}, ".explained img", 6),
        ("input_gradients", TWO, {}, ".explained svg", 24),
        ("input_gradients", TEXT, {"slice": "0:2", "method": "times-input"}, ".tokens", 2),
        ("track", TWO, {"steps": 2}, "svg.chart", 6),
        ("shapes", TEXT, {}, "td :text-is('IndexedSlices')", 1),
        (
            "doctor",
            LENET,
            {"scale": 255, "slice": "0:32", "budget": 0.1},
            "h4:has-text('unscaled-input')",
            1,
        ),
    ],
)
def test_each_command(look, name, files, options, selector, count):
    assert look(getattr(gradscope, name)(*files, **options)).locator(selector).count() == count


def test_flow_puts_a_dot_at_its_value_on_the_axis(look):
    norms = {("norms", "a"): np.array([1e-3, 0.01, 5]), ("norms", "b"): np.array([1, np.nan, 1])}
    page = look(written("per-example", norms))

    def middle(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2

    for dot, tick in zip(page.locator("#dots use").all(), ["0.01", "1"], strict=True):
        assert middle(dot) == pytest.approx(
            middle(page.locator(f"svg text:text-is('{tick}')")), abs=2
        )
    assert page.locator("td span").all_text_contents() == ["not finite in 1 of 3"]


@pytest.mark.parametrize("channels_first", [False, True])
def test_an_attribution_lies_over_its_own_pixel(look, channels_first):
    scores = np.zeros((1, 8, 10, 3))
    scores[0, 1, 7, 0], scores[0, 6, 2, 1], scores[0, 0, 0, 0] = 1, -1, np.nan
    scores = np.moveaxis(scores, -1, 1) if channels_first else scores
    arrays = {
        ("examples", "loss"): [0.5],
        ("input", "x"): scores,
        **kept("x", np.ones_like(scores)),
    }
    red, green, blue = pixels(look(written("input", arrays)).locator("img").last).transpose(2, 0, 1)
    assert np.argwhere(red > blue).tolist() == [[1, 7]]
    assert np.argwhere(red < blue).tolist() == [[6, 2]]
    assert (red[0, 0], green[0, 0]) == (255, 0)


def test_a_token_is_coloured_by_its_own_score(look):
    arrays = {
        ("examples", "loss"): [0.5],
        ("input", "ids"): np.ones((1, 5, 2)),
        ("tokens", "ids"): [[0, 2.0, -2.0, 0, 0]],
        **kept("ids", np.array([[7, 8, 9, 0, 0]])),
    }
    page = look(written("input", arrays, {("samples", "x", "ids"): {"vocabulary": 10}}))
    marks = page.locator("mark")
    assert marks.all_inner_texts() == ["7", "8", "9"]
    colours = marks.evaluate_all("all => all.map(mark => getComputedStyle(mark).backgroundColor)")
    assert colours[0].endswith(", 0)")
    assert colours[1:] == ["rgba(235, 64, 20, 0.7)", "rgba(26, 107, 242, 0.7)"]


def test_names_stay_text(look, tmp_path):
    finding = dict.fromkeys(["code", "severity", "where", "message", "advice"], HOSTILE)
    top = {"row": 0, "score": np.nan, "loss": np.inf, "label": HOSTILE, "prediction": HOSTILE}
    samples = kept(HOSTILE, np.array([HOSTILE], object))
    samples["samples", "x", HOSTILE * 2] = [np.eye(4)]
    history = {("history", name): [0.0, 1] for name in ("step", "global_norm")}
    page = look(
        [
            results.per_example(tmp_path / "<b>.h5", {HOSTILE: (3,), "a\x1b[2J\udc80": (2,)}),
            written(HOSTILE, {}),
            written("doctor", samples, records={"findings": [finding | {"examples": [0]}]}),
            written("rank", samples, records={"top": [top]}, by=HOSTILE),
            written("track", history | {("history", "norm", HOSTILE): [1.0, 2]}),
        ],
        viewport={"width": 400, "height": 800},
    )
    assert not page.locator("script, [onerror]").count()
    for selector in ("td code", ".box h4 span", ".excerpt", ".legend li", "h2"):
        assert HOSTILE in page.locator(selector).all_text_contents()
    assert page.locator("img").first.get_attribute("alt") == HOSTILE * 2
    assert "a\\x1b[2J\\udc80" in page.locator("svg text").all_text_contents()


def test_hundreds_of_weights_over_a_long_history(look, tmp_path):
    steps = np.arange(5000)
    curve = np.where(steps == 1234, 1e6, 1.0)  # a spike that thinning must keep
    arrays = {("history", "step"): steps, ("history", "loss"): curve}
    arrays["history", "global_norm"] = np.where(steps > 4000, np.nan, 1)
    for n in range(400):
        arrays["history", "norm", f"block{n}.kernel"] = curve * (0.9**n if n % 50 else np.nan)
    page = look(written("history", arrays))
    assert page.locator("svg path[clip-path][style*=accent]").first.bounding_box()["height"] > 150
    assert page.get_by_text("first at step 4,001").count() == 1
    assert section(page, "Gradient flow").locator("tbody tr").count() == 400
    assert (tmp_path / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_light_and_dark(look, scheme, dark):
    page = look(results.RELEASED / "per-example.h5", color_scheme=scheme)

    def brightness(selector, part):
        colour = page.locator(selector).first.evaluate(f"one => getComputedStyle(one).{part}")
        return np.mean([int(number) for number in colour[4:-1].split(",")])

    paper = brightness("article", "backgroundColor")
    assert (paper < 128) == dark and abs(paper - brightness("svg text", "fill")) > 120


@pytest.mark.slow
def test_a_million_rows_make_a_small_page_in_little_memory(look, tmp_path):
    rows, random = 1_000_000, np.random.default_rng(0)
    values = random.lognormal(size=rows).astype("f")
    values[777_777] = 1e9
    top = [{"row": n, "score": 1, "loss": 1, "label": 1, "prediction": 2} for n in range(64)]
    arrays = {
        ("examples", "index"): np.arange(rows),
        ("examples", "loss"): values[::-1],
        ("examples", "grad_norm"): values,
        ("per_example", "w0"): np.broadcast_to(values[:, None], (rows, 64)),
        **{("norms", f"w{n}"): values for n in range(10)},
        **kept("noise", random.integers(256, size=(64, 96, 96, 3), dtype="uint8")),
    }
    written("rank", arrays, records={"top": top}, path=tmp_path / "large.h5").close()
    tracemalloc.start()
    path = gradscope.report(tmp_path / "large.h5", tmp_path / "report.html")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.stat().st_size < 5e6 and peak < 128e6  # half of the largest tensor
    page = look(tmp_path / "large.h5")
    assert section(page, "Examples").locator("td").first.text_content() == "777777"
    (tmp_path / "large.h5").unlink()
