"""The words behind a model's token ids, and whether the model predicts the next one."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.trace.structure import Structure
from gradscope.models.dialect import is_a, is_float
from gradscope.models.forward import Call, Feed, Forward

# Byte-pair vocabularies write each byte as a character: a printable one as itself.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {256 + place: byte for place, byte in enumerate(_OTHERS)}


def of_tokenizer(structure: Structure) -> list[str]:
    """The vocabulary of a keras-hub model's preprocessor."""
    tokenizer = getattr(getattr(structure.network.model, "preprocessor", None), "tokenizer", None)
    if not tokenizer:
        return []
    known = vars(tokenizer).get("vocabulary")
    if isinstance(known, dict):  # whose id_to_token searches them all for each
        return sorted(known, key=known.__getitem__)
    return [tokenizer.id_to_token(number) for number in range(tokenizer.vocabulary_size())]


def of_lookup(run: Forward, embedding: Call) -> list[str]:
    """The vocabulary of the layer whose ids go unchanged into this embedding."""
    for calls in run.calls.values():
        for call in calls:
            if is_a(call.layer, "TextVectorization", "StringLookup", "IntegerLookup") and any(
                embedding.input is copy for copy in graphs.copies(call.outputs[0])
            ):
                return list(map(str, call.layer.get_vocabulary()))
    return []


def of_classes(structure: Structure, count: int) -> Sequence[str]:
    """The words of an output with this many classes, if those are tokens."""
    given, tables = structure.network.settings.words, _tables(structure.run, count)
    if given or not tables:
        return given if len(given) == count or (tables and len(given) < count) else ()
    own = {tuple(of_lookup(structure.run, table)) for table in tables}
    return of_tokenizer(structure) or (own.pop() if len(own) == 1 else ())


def as_written(entries: Sequence[str]) -> list[str]:
    """Each entry as it stands in a text, with any space before it."""
    if not any(entry[:1] == "Ġ" for entry in entries):
        return [entry.replace("▁", " ") for entry in entries]
    pieces = (entry.translate(_BYTES) for entry in entries)
    return [
        piece.encode("latin-1").decode(errors="replace") if max(piece, default="") < "Ā" else piece
        for piece in pieces
    ]


def is_causal(structure: Structure, position: int) -> bool:
    """Whether this output scores the vocabulary at each step, and no later token changes it."""
    run, model = structure.run, structure.network.model
    output = run.outputs[position]
    if not is_float(output) or output.shape.rank != 3:
        return False
    if any(kind.__name__ == "CausalLM" for kind in type(model).__mro__):
        return True
    tables = _tables(run, output.shape[2])
    tables = [table for table in tables if table.input.shape[1:2] == output.shape[1:2]]
    place = sum(map(is_float, run.outputs[:position]))

    def ignores_later(table: Call, seed: int) -> bool:
        feeds = (_made_up(structure, table, seed, changed) for changed in (False, True))
        a, b = (np.asarray(structure.traced.unoptimised(f)[place], float)[0] for f in feeds)
        moved = np.abs(a - b).max(axis=1)
        return bool(moved[1:].any() and moved[0] <= 1e-6 * moved.max())

    # Several rows, since any one id may be the padding, which no model looks at.
    with suppress(tf.errors.OpError), tf.init_scope(), structure.guarded():
        return any(all(ignores_later(table, seed) for seed in range(3)) for table in tables)
    return False


def _tables(run: Forward, size: int) -> list[Call]:
    """The calls that embed a sequence of ids, from a table of this size."""
    from_data = graphs.downstream(run.feed.x)
    return [
        call
        for calls in run.calls.values()
        for call in calls
        if is_a(call.layer, "Embedding") and call.layer.input_dim == size > 2
        if call.input.op in from_data and call.input.shape[1:].num_elements() != 1
        if call.outputs[0].shape.rank == call.input.shape.rank + 1  # not a tied output
    ]


def _made_up(structure: Structure, table: Call, seed: int, changed: bool) -> Feed:
    """A row with no zeros for padding. `changed` gives it other tokens after its first."""
    reached, rows = graphs.upstream([table.input]), []
    words = of_lookup(structure.run, table)[2:] or ["a", "b"]
    for x in structure.run.feed.x:
        places = np.arange(8 if x.dtype == tf.string else x.shape[1:].num_elements())
        ids = seed + places + changed * (places > 0) * (x.op in reached)
        if x.dtype == tf.string:
            rows.append(tf.fill(x.shape, " ".join(words[n % len(words)] for n in ids)))
        else:
            ids = 1 + ids % (table.layer.input_dim - 1) * (x.op in reached)
            rows.append(tf.cast(ids.reshape(x.shape), x.dtype))
    return Feed(tf.zeros(1, tf.int64), tuple(rows))
