"""What is said about the data: notes, warnings, and where a refused value lies."""

from dataclasses import dataclass, field

import numpy as np

from gradscope.base.errors import GradscopeError


@dataclass
class Log:
    """Choices and adaptations (notes) and doubts (warnings), each said once."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    topics: dict[str, str] = field(default_factory=dict)  # each with its warning

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str | None, topic: str | None = None) -> None:
        """Warnings that share a topic are one warning, though they name different rows."""
        if text and (topic or text) not in self.topics:
            self.topics[topic or text] = text
            self.warnings.append(text)

    def merge(self, other: "Log") -> None:
        for text in other.notes:
            self.note(text)
        for topic, text in other.topics.items():
            self.warn(text, topic)

    def clear(self) -> None:
        for said in (self.notes, self.warnings, self.topics):
            said.clear()


@dataclass(frozen=True)
class Excerpt:
    """Some rows of a field, as messages name them."""

    label: str  # such as "'x' in data.npz"
    index: np.ndarray  # their row numbers
    log: Log
    hint: str = ""  # a line that ends an error about their shape
    typed: bool = True  # false for a table or a folder, whose dtype is not the user's choice

    def first(self, bad: np.ndarray) -> int:
        """The number of the first row with a marked value."""
        return int(self.index[np.unravel_index(bad.argmax(), bad.shape)[0]])

    def refuse(self, bad: np.ndarray, values: np.ndarray, problem: str) -> None:
        """Raise for the first marked value, if there is one."""
        if bad.any():
            value = values.flat[bad.argmax()]
            seen = f"row {self.first(bad)} of {self.label} holds {value}, "
            raise GradscopeError(seen + problem)

    def wrong_shape(self, message: str) -> GradscopeError:
        return GradscopeError(message + "\n" + self.hint if self.hint else message)
