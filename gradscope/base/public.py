"""What a Python caller sees of a public function: every option, and errors that name keywords."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar, get_args

from gradscope.base import options
from gradscope.base.errors import GradscopeError

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_CHOICES = (
    options.Reduction,
    options.Store,
    options.Attribution,
    options.Ranking,
    options.Matrix,
    options.Influence,
)
_WORDS = "|".join(
    ["loss", "step", "output", "last", "wrong", *(word for c in _CHOICES for word in get_args(c))]
)
# A flag's value is a choice, or has a quotation mark, digit, capital, colon or underscore early on.
_VALUE = rf"""'[^'\n]*'|(?:{_WORDS})\b|(?:[A-Z\d]|[a-z]+[:_])(?:[^\s,;)]|,\S)*(?<!\.)"""
# Commands, and the user's own text in quotes, are left as they are.
_KEPT = r"""`[^`\n]*`|(?<!\w)'[^'\n]*'|(?:ray start|gradscope show) .*"""
_FLAG = re.compile(rf"{_KEPT}|(?<![^\s(])(?:--([a-z][a-z-]*)|-(o)\b)(?: ({_VALUE}))?")
_SWITCHES = {"gradcam", "keep_gradients", "from_logits", "stats", "pre_activation", "activations"}


def as_keywords(message: str) -> str:
    """A message that names flags, for Python: `--of class:true` becomes `of='class:true'`."""

    def keyword(match: re.Match[str]) -> str:
        name, value = "output" if match[2] else (match[1] or "").replace("-", "_"), match[3] or ""
        if not name:
            return match[0]
        if name.startswith("no_"):
            return f"{name.removeprefix('no_')}=False {value}".rstrip()
        if name in _SWITCHES or options.DEFAULTS.get(name) is False:
            return f"{name}=True {value}".rstrip()
        plain = re.fullmatch(r"'.*'|[\d./]*|[A-Z]", value)
        return f"{name}={value if plain else repr(value)}"

    return _FLAG.sub(keyword, message)


@contextmanager
def keyword_errors() -> Iterator[None]:
    try:
        yield
    except GradscopeError as error:
        if error.with_flags is None:
            error.with_flags = str(error)
            error.args = (as_keywords(error.with_flags),)
        raise


def public(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Spell out `**options` in the signature, and add the shared meanings to the docstring."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with keyword_errors(), ExitStack() as stack:
            if isinstance(wanted := kwargs.get("progress"), bool):
                from gradscope.base.progress import progress_bar  # rich takes a while to import

                kwargs["progress"] = stack.enter_context(progress_bar()) if wanted else None
            return function(*args, **kwargs)

    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if rest := parameters.pop("options", None):
        for name, kind in get_args(rest.annotation)[0].__annotations__.items():
            default = options.DEFAULTS[name]
            parameters[name] = inspect.Parameter(
                name, rest.KEYWORD_ONLY, default=default, annotation=kind
            )
    text = inspect.getdoc(function) or ""
    shared = [n for n in parameters if n in options.MEANINGS and f"\n    {n}: " not in text]
    text += "" if "\nArgs:\n" in text else "\n\nArgs:"
    call.__doc__ = text + "".join(f"\n    {name}: {options.MEANINGS[name]}" for name in shared)
    vars(call)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return call
