"""The words behind token ids: from the model's own vocabulary or tokeniser, or from a file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.data import Batch
from gradscope.data.lists import read_list
from gradscope.engine import graphs
from gradscope.models.dialect import is_a
from gradscope.models.forward import Call, Forward
from gradscope.run.setup import Setup

_PADDING = ("[pad]", "<pad>")
_WORD_STARTS = "Ġ▁"  # how byte-pair and SentencePiece vocabularies write a space


@dataclass(frozen=True)
class Vocabulary:
    entries: Sequence[str]
    mask_zero: bool
    mask: int | None  # the position of an input that marks the padding

    def words(self, ids: np.ndarray, batch: Batch) -> np.ndarray:
        """Padding is empty, and an id beyond the vocabulary keeps its number."""
        words = np.frompyfunc(self._word, 1, 1)(ids.astype(int))
        if self.mask is not None and batch.x[self.mask].shape == ids.shape:
            words[batch.x[self.mask] == 0] = ""
        return np.asarray(words)

    def _word(self, number: int) -> str:
        if number < self.mask_zero:
            return ""
        word = str(self.entries[number]) if number < len(self.entries) else f"#{number}"
        return "" if word.casefold() in _PADDING else word.lstrip(_WORD_STARTS) or word


def vocabularies(setup: Setup) -> dict[str, Vocabulary]:
    """By the name of each place where an embedding stands in for an input."""
    structure, given = setup.engine.structure, setup.options["vocabulary"]
    calls = {
        site: call
        for site, encoding in setup.engine.objective.encodings.sites.items()
        if is_a((call := structure.run.calls[encoding.layer][encoding.number]).layer, "Embedding")
    }
    if given is not None and not calls:
        raise GradscopeError.of(
            "{--vocabulary=} names token ids, and no input goes into an Embedding."
        )
    tokenizer = getattr(getattr(setup.opened.model, "preprocessor", None), "tokenizer", None)
    if given is not None:
        outer: Sequence[str] = read_list(given, setup.options["encoding"])
    else:
        outer = _of_tokenizer(tokenizer) if tokenizer else ()
    # Smaller tables beside that of the words are for positions, segments or tags.
    largest = max((call.layer.input_dim for call in calls.values()), default=0)
    if isinstance(given, str | os.PathLike):
        _check_places(outer, largest, str(given))
    mask = next((n for n, port in enumerate(structure.inputs) if port.name == "padding_mask"), None)
    found = {}
    for site, call in calls.items():
        if entries := (call.layer.input_dim == largest and outer) or _own(structure.run, call):
            found[site] = Vocabulary(entries, call.layer.mask_zero, mask)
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


def _of_tokenizer(tokenizer: object) -> list[str]:
    spell, size = (getattr(tokenizer, name) for name in ("id_to_token", "vocabulary_size"))
    known = vars(tokenizer).get("vocabulary")
    if isinstance(known, dict):  # whose id_to_token searches them all for each
        return sorted(known, key=known.__getitem__)
    return [spell(number) for number in range(size())]


def _own(run: Forward, embedding: Call) -> list[str] | None:
    """The vocabulary of the layer whose ids go unchanged into this embedding."""
    for calls in run.calls.values():
        for call in calls:
            if is_a(call.layer, "TextVectorization", "StringLookup", "IntegerLookup") and any(
                embedding.input is copy for copy in graphs.copies(call.outputs[0])
            ):
                return list(call.layer.get_vocabulary())
    return None
