"""The words behind token ids: from the model's own vocabulary or tokeniser, or from a file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.data import Batch
from gradscope.data.lists import read_list
from gradscope.engine import graphs
from gradscope.engine.trace import tokens
from gradscope.engine.trace.masks import Masks
from gradscope.models.dialect import is_a
from gradscope.models.forward import Call
from gradscope.run.setup import Setup

_PADDING = ("[pad]", "<pad>")


@dataclass(frozen=True)
class Vocabulary:
    entries: Sequence[str]  # as they stand in a text
    mask_zero: bool
    mask: int | None  # the position of an input that marks the padding

    def words(self, ids: np.ndarray, batch: Batch) -> np.ndarray:
        """Padding is empty, and an id beyond the vocabulary keeps its number."""
        bare = np.frompyfunc(lambda piece: piece.lstrip(" ") or piece, 1, 1)
        return np.asarray(bare(self._pieces(ids, batch)))

    def texts(self, ids: np.ndarray, batch: Batch) -> list[str]:
        """Each row as running text, with the pieces of a word joined."""
        rows = ([*filter(None, row.ravel())] for row in self._pieces(ids, batch))
        if self._has_spaces:
            return ["".join(pieces).strip() for pieces in rows]
        return [" ".join(pieces).replace(" ##", "") for pieces in rows]

    @cached_property
    def _has_spaces(self) -> bool:
        return any(entry[:1] == " " and entry.strip() for entry in self.entries)

    def _pieces(self, ids: np.ndarray, batch: Batch) -> np.ndarray:
        pieces = np.frompyfunc(self._piece, 1, 1)(ids.astype(int))
        if self.mask is not None and batch.x[self.mask].shape == ids.shape:
            pieces[batch.x[self.mask] == 0] = ""
        return np.asarray(pieces)

    def _piece(self, number: int) -> str:
        if number < self.mask_zero:
            return ""
        piece = self.entries[number] if number < len(self.entries) else f"#{number}"
        return "" if piece.casefold() in _PADDING else piece


def _embeddings(setup: Setup) -> dict[str, Call]:
    run = setup.engine.structure.run
    return {
        site: call
        for site, encoding in setup.engine.objective.encodings.sites.items()
        if is_a((call := run.calls[encoding.layer][encoding.number]).layer, "Embedding")
    }


def mask_inputs(setup: Setup) -> dict[str, int]:
    """For a model of one text, the position of the input that marks its padding."""
    structure, calls = setup.engine.structure, _embeddings(setup)
    largest = max((call.layer.input_dim for call in calls.values()), default=0)
    texts = [site for site, call in calls.items() if call.layer.input_dim == largest]
    if len(texts) != 1 or len(structure.inputs) < 2:
        return {}
    masks = [graphs.origin(mask.tensor) for mask in Masks(structure.run).all()]
    inputs = enumerate(zip(structure.inputs, structure.run.feed.x, strict=True))
    marking = [n for n, (p, x) in inputs if p.name == "padding_mask" or any(x is m for m in masks)]
    shape = calls[texts[0]].input.shape
    is_own = len(marking) == 1 and structure.run.feed.x[marking[0]].shape == shape
    return {texts[0]: marking[0]} if is_own else {}


def vocabularies(setup: Setup) -> dict[str, Vocabulary]:
    """By the name of each place where an embedding stands in for an input."""
    structure, given = setup.engine.structure, setup.options["vocabulary"]
    calls = _embeddings(setup)
    if given is not None and not (calls or setup.engine.objective.words):
        raise GradscopeError.of(
            "{--vocabulary=} names token ids, and no input goes into an Embedding."
        )
    if given is not None:
        outer: Sequence[str] = read_list(given, setup.options["encoding"])
    else:
        outer = tokens.of_tokenizer(structure)
    # Smaller tables beside that of the words are for positions, segments or tags.
    largest = max((call.layer.input_dim for call in calls.values()), default=0)
    if isinstance(given, str | os.PathLike) and calls:
        _check_places(outer, largest, str(given))
    found, masks = {}, mask_inputs(setup)
    for site, call in calls.items():
        given_here = outer if call.layer.input_dim == largest else ()
        if entries := given_here or tokens.of_lookup(structure.run, call):
            found[site] = Vocabulary(
                tokens.as_written(entries), call.layer.mask_zero, masks.get(site)
            )
    return found


def _check_places(entries: Sequence[str], size: int, name: str) -> None:
    """A stray empty line would move every word after it to another id."""
    filled = [number for number, entry in enumerate(entries) if entry.strip(" \t")]
    gaps = [first + 1 for first, second in pairwise(filled) if second > first + 1]
    if gaps and filled[-1] >= size:
        raise GradscopeError(
            f"line {gaps[0] + 1} of {name} is empty, and it has more lines than the model's "
            f"{size:,} ids.\n" + Message("Give {--vocabulary=} one line for each id, from 0.")
        )
