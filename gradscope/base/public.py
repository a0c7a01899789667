"""What a Python caller sees of a public function: every option, and errors that name keywords."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar, get_args

from gradscope.base import options
from gradscope.base.errors import GradscopeError

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


@contextmanager
def keyword_errors() -> Iterator[None]:
    try:
        yield
    except GradscopeError as error:
        error.for_python = True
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
