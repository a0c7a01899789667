"""A class's score, before a final softmax or sigmoid; or the difference of two."""

import math
import unicodedata
from functools import partial

import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing, nearest
from gradscope.base.messages import Message
from gradscope.base.options import is_class_name
from gradscope.engine.trace import tokens
from gradscope.engine.trace.channels import channels_first
from gradscope.engine.trace.endings import ending
from gradscope.engine.trace.masks import Masks
from gradscope.engine.trace.outputs import Part
from gradscope.engine.trace.structure import Structure
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward

_OTHER_WAYS = "class:predicted, class:true or a number"


class ClassScore(Part):
    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        settings = self.network.settings
        self._choose_head()
        self.scored = self._position = position = self.head or 0
        self._which = {"class": settings.of.name}
        if settings.against is not None:
            self._which["against"] = rival = str(settings.against).removeprefix("class:")
            self.description += f" against {rival if rival == rival.strip() else repr(rival)}"
        self.labels = "required" if "true" in self._which.values() else "unused"
        self._read_losses()
        self.class_axis = self._find_axis()
        output = self._output(position)
        self.losses = [loss if n == position else None for n, loss in enumerate(self.losses)]
        width = output.shape[self.class_axis] if output.shape else 1
        self._two_sided, self._count = width == 1, 2 if width == 1 else width or 0
        if self._two_sided and output.activation != "sigmoid" and output.loss != "binary":
            raise self._error(
                "the model gives one number a row and is no classifier, so it has no classes.\n"
                + Message("Use {--of output}.")
            )
        self.words = () if settings.names else tokens.of_classes(structure, self._count)
        self._which = {role: self._numbered(word) for role, word in self._which.items()}
        if self._which["class"] == self._which.get("against"):
            raise GradscopeError.of("{--against=} names the class itself. Name another one.")
        del self.ignores["against"]
        if (self._two_sided and not output.activation) or (
            self.labels == "required" and output.ignore_class is not None
        ):
            del self.ignores["loss"], self.ignores["from_logits"]  # they say what the classes are
        if self.head is None and structure.output_names[1:]:
            self.notes.append(
                f"The class score is that of the first output, '{output.name}'. "
                + Message("Choose another with {--head=}.")
            )
        self._choose_positions(output.shape)

    def _find_axis(self) -> int:
        """That of the classes, counted from the end."""
        run, found = self.structure.run, self.structure.endings[self._position]
        output, loss = run.outputs[self._position], self.losses[self._position]
        if found and found.activation == "softmax":
            return found.axis
        if not is_float(output):
            return -1
        if loss and loss.kind != "binary" and (axis := loss.argument("axis")) not in (None, -1):
            return int(axis % output.shape.rank - output.shape.rank)
        return 1 - output.shape.rank if channels_first(run, output) else found.axis if found else -1

    def _choose_positions(self, shape: tuple[int | None, ...]) -> None:
        sizes = tuple(n for axis, n in enumerate(shape, -len(shape)) if axis != self.class_axis)
        self._default_to_last(self._position)
        rest = f"its positions are {sizes}" if sizes else "there are no positions"
        what = f"one row's output has the shape {shape}, and without the classes' axis {rest}"
        self._place(self.structure.run.outputs[self._position], sizes, what, "positions")
        self._name_place()
        if self.summed and not self.at and self._which["class"] == "predicted":
            self.notes.append(
                Message(
                    "Each position adds the score of its own predicted class. To explain one "
                    "class or one place, use {--of class:K} and {--at=}."
                )
            )

    def _numbered(self, word: str) -> str:
        """A class's number, or else `predicted` or `true`."""
        names, count = self.network.settings.names, self._count
        if not is_class_name(word):
            if word in self.words and str(number := self.words.index(word)) != word:
                meant = "an id" if word.isdecimal() else f"the {word} class"
                self.warnings.append(f"'{word}' is taken as {meant}. That token's id is {number}.")
            if word.isdecimal() and int(word) >= count:
                shape = self._output(self._position).shape
                raise self._error(
                    f"there is no class '{word}': one row's output has the shape {shape}.\n"
                    f"Use {_OTHER_WAYS} from 0 to {count - 1}."
                )
            return str(int(word)) if word.isdecimal() else word
        if self.words:
            return str(self._token(word))
        word = unicodedata.normalize("NFC", word)  # as the names are
        if word not in names:
            known = Message("Name the classes with {--classes=}, or tokens with {--vocabulary=}")
            if names:
                known = Message("Nearest names: {}", nearest(word, names))
                known = known if names[8:] else Message("The classes are {}", listing(names))
            raise self._error(f"there is no class '{word}'.\n" + known + f". Or use {_OTHER_WAYS}.")
        if count != len(names):
            raise self._error(
                f"the model has {count} classes and {len(names)} are named, so the number of "
                f"'{word}' is unknown.\n" + Message("List all with {--classes=}.")
            )
        self.by_name = True
        return str(names.index(word))

    def _token(self, word: str) -> int:
        written, spaced = tokens.as_written(self.words), f" {word}"
        if word in written and spaced in written:
            self.warnings.append(
                f"'{word}' is the token with no space before it. After a space, the model has "
                f"another one: write '{spaced}'."
            )
        # Some vocabularies hold no spaces, and some hold a word only with one.
        for entries, form in ((self.words, word), *((written, w) for w in (word, spaced))):
            if form in entries:
                return entries.index(form)
        if word.strip() in written and not any(entry[:1] == " " for entry in written):
            return written.index(word.strip())
        raise GradscopeError(
            f"the vocabulary has no token {word!r}.\n"
            f"Nearest tokens: {nearest(repr(word), map(repr, written))}."
        )

    def _error(self, message: str) -> GradscopeError:
        names = self.structure.output_names
        if self.head is None and names[1:]:
            message += Message(
                "\nThat is the first output, '{}'. For {}, add {--head=}.",
                names[0],
                listing(names[1:]),
            )
        return GradscopeError(message)

    def _takes_unknown_labels(self, position: int) -> bool:
        return position == self._position and self.labels == "required"

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        scores, real = self._scores(run)
        classes, values = self._classes(run, scores, real), tf.zeros((), self.network.dtype)
        for role, sign in (("class", 1), ("against", -1))[: len(classes)]:
            own = classes[role]
            chosen = tf.gather(scores, tf.maximum(own, 0), batch_dims=own.shape.rank)
            chosen = tf.where(own >= 0, chosen, tf.zeros_like(chosen))
            values += sign * tf.cast(chosen, self.network.dtype)
        real = None if real is None else tf.reduce_any(real, axis=-1)
        return {"": self._total(run, values, real)}

    def classes(self, run: Forward) -> dict[str, tf.Tensor]:
        """The class at each position, and -1 at those that do not count."""
        found = self._classes(run, *self._scores(run))
        return {role: _as_long_as_any_row(run, classes) for role, classes in found.items()}

    def _classes(
        self, run: Forward, scores: tf.Tensor, real: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        positions = tf.shape(scores)[:-1]
        if held := run.feed.classes:
            uneven = scores.shape[1:-1][:1].as_list() == [None]
            return {role: c[:, : positions[1]] if uneven else c for role, c in held.items()}
        counts = tf.ones(positions, tf.bool)
        if real is not None:  # the classes may be positions themselves, as in finding a span
            scores = tf.where(real, scores, tf.constant(-math.inf, scores.dtype))
            counts = real = tf.reduce_any(real, axis=-1)
        if self.at:
            counts &= self.at.over(tf.cast(scores[..., 0], self.network.dtype), real) != 0
        found = {role: self._chosen(run, scores, which) for role, which in self._which.items()}
        for classes in found.values():
            counts &= classes >= 0
        return {role: tf.where(counts, c, -tf.ones_like(c)) for role, c in found.items()}

    def _chosen(self, run: Forward, scores: tf.Tensor, which: str) -> tf.Tensor:
        positions = tf.shape(scores)[:-1]
        if which == "predicted":
            return tf.argmax(scores, axis=-1)
        if which != "true":
            return tf.fill(positions, tf.constant(int(which), tf.int64))
        labels: tf.Tensor = run.feed.y[self._position]
        output, loss = run.outputs[self._position].shape, self.losses[self._position]
        if not self._two_sided and labels.shape[1:].is_compatible_with(output[1:]):
            return tf.argmax(labels, axis=self.class_axis)
        if labels.dtype.is_floating:
            labels = tf.round(labels)
        sizes = labels.shape[1:].num_elements(), scores.shape[1:-1].num_elements()
        if sizes[0] == 1 and self.at:  # the label of the place that is chosen
            labels = tf.repeat(tf.reshape(labels, [-1]), tf.reduce_prod(positions[1:]))
        elif None not in sizes and sizes[0] != sizes[1]:
            raise GradscopeError(
                f"class:true needs a label for each of the positions {scores.shape[1:-1]}, and a "
                f"row's labels have the shape {labels.shape[1:]}.\n"
                + Message("Give those, or for one label choose its place with {--at=}.")
            )
        classes = tf.reshape(tf.cast(labels, tf.int64), positions)
        if (ignored := loss.argument("ignore_class") if loss else None) is None:
            return classes
        return tf.where(tf.equal(classes, ignored), -tf.ones_like(classes), classes)

    def _scores(self, run: Forward) -> tuple[tf.Tensor, tf.Tensor | None]:
        """With the classes last, and which of them are real."""
        output = run.outputs[self._position]
        found, real = ending(output), self._real(run, Masks(run), output)
        last = partial(_classes_last, axis=self.class_axis)
        scores = last(found.logits if found else output)
        scores = tf.concat([-scores, scores], axis=-1) if self._two_sided else scores
        return scores, None if real is None else last(real)


def _classes_last(values: tf.Tensor, axis: int) -> tf.Tensor:
    values = values[:, None] if values.shape.rank == 1 else values
    if axis == -1:
        return values
    axes = list(range(values.shape.rank))
    axes.append(axes.pop(axis))
    return tf.transpose(values, axes)


def _as_long_as_any_row(run: Forward, classes: tf.Tensor) -> tf.Tensor:
    if classes.shape[1:2].as_list() != [None]:
        return classes
    pairs = zip(run.feed.x, run.feed.lengths, strict=False)
    width = max([run.hooks.longest, *(x.shape[1] for x, length in pairs if length is not None)])
    room = [[0, 0], [0, width - tf.shape(classes)[1]], *[[0, 0]] * (classes.shape.rank - 2)]
    padded = tf.pad(classes, room, constant_values=-1) if width else classes
    return tf.ensure_shape(padded, (classes.shape[0], width or None, *classes.shape[2:]))
