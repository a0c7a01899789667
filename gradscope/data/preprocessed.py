"""Raw text for a model whose `fit` would pass it through a preprocessor, as keras-hub's does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.spec import Input, Output
from gradscope.data.arrays import Derived, Field, Group, as_text, is_text
from gradscope.data.contents import Contents, Inputs
from gradscope.data.log import Log
from gradscope.data.matching import Selection, members

# From texts to x alone, or to (x, y, sample_weight) where the text is its own label.
Preprocessor = Callable[[list[str]], tuple[object, ...]]
_TEXT = (Input("text", (), "string"),)


class Preprocessed(Contents):
    def __init__(self, raw: Contents, preprocessor: Preprocessor) -> None:
        vars(self).update(vars(raw))
        self._raw, self._preprocessor = raw, preprocessor

    def by_number(self) -> None:
        self._raw.by_number()

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        chosen = self._raw.select(_TEXT, outputs, log)
        [texts] = members(chosen.x)

        @lru_cache(2)  # every part of a batch comes from one call
        def run(*rows: int) -> tuple[object, ...]:
            return self._preprocessor([*map(as_text, texts.array.take(np.array(rows)).ravel())])

        def field(role: int, key: str | None) -> Field:
            def take(rows: np.ndarray) -> np.ndarray:
                part = run(*rows.tolist())[role]
                return np.asarray(part[key] if isinstance(part, Mapping) else part)

            array = Derived.like_first(texts.array.shape[0], take)
            return Field(f"{texts.label}, preprocessed", array, flat=True)

        groups: list[Group] = [
            {key: field(role, key) for key in part}
            if isinstance(part, Mapping)
            else field(role, None)
            for role, part in enumerate(run(0))
        ]
        log.note(f"{texts.label}: passed through the model's preprocessor")
        roles = [*groups[1:], *[chosen.y, chosen.weights][len(groups) - 1 :]]
        return replace(chosen, x=groups[0], y=roles[0], weights=roles[1])


def holds_text(contents: Contents) -> bool:
    try:
        fields = members(contents.select(_TEXT, (), Log()).x)
    except GradscopeError:
        return False
    return len(fields) == 1 and is_text(fields[0].array.dtype)
