"""An example in a page: its picture, text or named values, over its caption."""

from collections.abc import Iterator

from gradscope.store import Stored
from gradscope.views.examples import Sample, Samples, feature_names
from gradscope.views.markup import Html, tag
from gradscope.views.pictures import coloured, element
from gradscope.views.scores import Record, facts, is_wrong, row_title

LARGE, SMALL = 160, 104  # pixels
_MOST_PICTURES, _MOST_CHARACTERS, _MOST_VALUES = 3, 400, 30


def card(result: Stored, samples: Samples, record: Record, side: int, *more: str) -> Html:
    record = {"name": samples.names.get(record["row"])} | record
    shown = list(_inputs(samples.inputs(record["row"]), side))
    return tag(f"div.card.{'small' * (side == SMALL)}", caption(result, record, *more), shown)


def caption(result: Stored, record: Record, *more: str) -> Html:
    said = [
        tag(f"div.{'wrong' * (name == 'prediction' and is_wrong(record))}", f"{name} {text}")
        for name, text in facts(result, record).items()
    ]
    title = tag("b", row_title(record), title=f"row {record['row']}")
    return tag("div.caption", title, said, (tag("div", text) for text in more))


def _inputs(inputs: list[Sample], side: int) -> Iterator[Html]:
    pictures, pairs, count = 0, [], 0
    for sample in inputs:
        if (image := sample.image) is not None:
            if (pictures := pictures + 1) <= _MOST_PICTURES:
                yield element(coloured(image, side), sample.entry["name"])
        elif (text := sample.text) is not None:
            yield tag("p.excerpt", text[:_MOST_CHARACTERS], "…" * (len(text) > _MOST_CHARACTERS))
        else:
            count += sample.values.size
            names = feature_names(sample.entry, sample.values.shape)[:_MOST_VALUES]
            pairs += [[tag("dt", n), tag("dd", sample.value(i)[:80])] for i, n in enumerate(names)]
    if pairs:
        more = count - _MOST_VALUES
        yield tag("dl", pairs[:_MOST_VALUES], tag("dt", f"and {more:,} more") if more > 0 else None)
