"""Files that another version of Keras saved: they mean what they meant there, or say why not."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from unittest.mock import patch

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models.loading.libraries import is_keras2
from gradscope.models.loading.limits import config_nodes
from gradscope.models.loading.saved import Saved
from gradscope.models.runtime import import_tensorflow, version_numbers

# In this version alone, a mask ends at these layers unless a Functional model recorded it.
_DROPS_MASKS, _RECURRENT = (3, 16, 0), ("RNN", "Bidirectional", "TimeDistributed")


def refuse_keras1(saved: Saved) -> None:
    if saved.keras and version_numbers(saved.keras) < (2,):
        import_tensorflow()
        raise GradscopeError(
            f"{saved.path} was saved by Keras {saved.keras}. Keras 1's layers cannot be rebuilt "
            f"by this Keras, {importlib.import_module('keras').__version__}.\n"
            "Write a function that returns the model, and load the file as its weights: "
            + Message("{--code FILE.py:Name}")
        )


def upgrade_advice(saved: Saved, library: ModuleType) -> str | None:
    """If the file's Keras is newer than this one."""
    theirs, ours = version_numbers(saved.keras or "0"), version_numbers(library.__version__)
    if theirs[0] != ours[0] or theirs <= ours:
        return None
    package = "tf-keras" if is_keras2(library) else "keras"
    return (
        f"The file was saved by Keras {saved.keras}, which is newer than this Keras, "
        f"{library.__version__}. Upgrade: pip install '{package}>={saved.keras}'"
    )


def check_builtins(saved: Saved, config: object, library: ModuleType) -> None:
    """A class that only the newer Keras has would be taken for one of the user's."""
    if advice := upgrade_advice(saved, library):
        for node in config_nodes(config):
            package, _, module = str(node.get("module")).partition(".")
            name, home = str(node.get("class_name")), getattr(library, module, None)
            if package == "keras" and home and not hasattr(home, name):
                raise GradscopeError(f"the model uses {name!r}, which this Keras lacks.\n{advice}")


@contextlib.contextmanager
def masking_as_saved(saved: Saved, library: ModuleType, notes: list[str]) -> Iterator[None]:
    """Layers that are made in this block pass masks on as they did where the file was saved."""
    theirs = version_numbers(saved.keras or "0")
    passes = theirs < _DROPS_MASKS
    nodes = config_nodes(saved.config)
    masks = any(node.get("mask_zero") or node.get("class_name") == "Masking" for node in nodes)
    note = (
        f"Recurrent layers {'pass on' if passes else 'drop'} their mask, as in Keras "
        f"{saved.keras}, which saved the model. Keras {library.__version__} would not."
    )

    made: dict[int, object] = {}

    def assign(layer: object, name: str, value: object) -> None:
        """Keras's constructor assigns first. What a subclass assigns after that stands."""
        if name == "supports_masking" and id(layer) not in made:
            made[id(layer)] = layer
            if masks and value != passes and note not in notes:
                notes.append(note)
            value = passes
        library.layers.Layer.__setattr__(layer, name, value)

    with contextlib.ExitStack() as stack:
        if (3,) <= theirs <= _DROPS_MASKS and not is_keras2(library):
            for kind in (getattr(library.layers, name) for name in _RECURRENT):
                stack.enter_context(patch.object(kind, "__setattr__", assign))
        yield
