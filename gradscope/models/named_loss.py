"""The loss that --loss names: `mse`, or `Huber(delta=0.05)`. The text is parsed, and never run."""

import ast
import inspect
from collections.abc import Callable
from types import ModuleType

from gradscope.base.errors import GradscopeError, nearest
from gradscope.base.messages import Message
from gradscope.models.failures import loading
from gradscope.models.loading.libraries import is_keras2, private
from gradscope.models.loading.user_code import Code

_PREFIXES = ("keras.losses.", "tf.keras.losses.", "tf_keras.losses.", "losses.")
Call = tuple[list[object], dict[str, object]]


def named_loss(text: str, library: ModuleType, code: Code | None) -> object:
    """One loss, or a list or dict with one for each output."""

    def read(node: ast.expr) -> object:
        match node:
            case ast.List(items):
                return [read(item) for item in items]
            case ast.Dict(keys, values):
                return {_literal(text, k): read(v) for k, v in zip(keys, values, strict=True)}
            case ast.Constant(None):
                return None
            case ast.Constant(str(name)):
                return _loss(name, None, library, code)
            case ast.Call(function, args, keywords) if all(word.arg for word in keywords):
                named = {str(word.arg): _literal(text, word.value) for word in keywords}
                call = [_literal(text, value) for value in args], named
                return _loss(ast.unparse(function), call, library, code)
        return _loss(ast.unparse(node), None, library, code)

    try:
        parsed = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if any(bracket in text for bracket in "([{"):
            raise _not_plain(text) from None
        parsed = ast.Constant(text)
    return read(parsed)


def _loss(name: str, call: Call | None, library: ModuleType, code: Code | None) -> object:
    """A name means what --code defines, if it does, unless it begins with `keras.losses.`."""
    args, kwargs = call or ([], {})
    own = code.objects() if code else {}
    stock = next((name.removeprefix(p) for p in _PREFIXES if name.startswith(p)), name)
    found = own.get(name) or _stock(stock, library)
    if found is None:
        names = [*own, *(n for n in dir(library.losses) if not n.startswith("_"))]
        raise GradscopeError(f"no loss is called '{name}'.\nNearest names: {nearest(name, names)}.")
    signature = inspect.signature(found)
    running = code.running if code else loading
    with running(f"the loss {name} could not be made", f"Its arguments are {stock}{signature}."):
        if inspect.isclass(found):
            return found(*args, **kwargs)
        if call is None:
            return found
        try:
            signature.bind(None, None, **kwargs)
            takes_rows = not args and _required(signature) >= 2
        except TypeError:
            takes_rows = False
        if takes_rows:
            # Where Keras's own classes keep their arguments, and where from_logits is looked for.
            module = private(library, "losses" if is_keras2(library) else "losses.losses")
            wrapper = module.LossFunctionWrapper(found, name=found.__name__)
            wrapper._fn_kwargs.update(kwargs)
            return wrapper
        if name not in own:
            raise TypeError("a function takes only its own arguments, each by name")
        return found(*args, **kwargs)  # a function that returns the loss


def _required(signature: inspect.Signature) -> int:
    return sum(p.default is p.empty for p in signature.parameters.values())


def _stock(name: str, library: ModuleType) -> Callable[..., object] | None:
    try:
        found = library.losses.get(name)
    except ValueError:
        return None
    if isinstance(found, library.losses.Loss):
        return type(found)
    return found if callable(found) else None


def _literal(text: str, node: ast.expr | None) -> object:
    try:
        return ast.literal_eval(node or "")
    except (SyntaxError, ValueError, TypeError):
        raise _not_plain(text) from None


def _not_plain(text: str) -> GradscopeError:
    return GradscopeError(
        f"the loss {text!r} is not a name with plain values for its arguments.\n"
        "Write numbers, quoted text, lists, True, False or None, "
        + Message("as in {--loss 'Huber(delta=0.05)'}")
    )
