"""Private names of Keras, used so that gradscope stops if one goes.

Where an object always has the name, read it plainly, or replace it with `Shadows.set`. Where its
absence means something, such as "no mask", use `optional`: that would otherwise be the answer for
every object once Keras drops the name.
"""

import importlib
import inspect
import re
import sys
from functools import cache
from typing import Any

from gradscope.base.errors import GradscopeError

# The modules that set each name: under keras.src, and under tf_keras.src.
_HOMES: dict[str, tuple[str | None, str | None]] = {
    "_activity_regularizer": (None, "engine.base_layer"),
    "_build_shapes_dict": ("layers.layer", None),
    "_call_has_training_arg": ("layers.layer", None),
    "_compile_loss": ("trainers.trainer", None),
    "_compiled_trainable_state": (None, "engine.training"),
    "_create_all_weights": (None, "optimizers.legacy.optimizer_v2"),
    "_dtype_policy": ("layers.layer", "engine.base_layer"),
    "_fn_kwargs": ("losses.losses", "losses"),
    "_functional": ("models.sequential", None),
    "_hyper": (None, "optimizers.legacy.optimizer_v2"),
    "_inputs_struct": ("ops.function", None),
    "_is_graph_network": (None, "engine.functional"),
    "_iterations": ("optimizers.base_optimizer", "optimizers.optimizer"),
    "_keras_logits": ("activations.activations", "backend"),
    "_keras_mask": ("backend.common.masking", "engine.base_layer"),
    "_layers": ("layers.layer", None),
    "_nested_inputs": (None, "engine.functional"),
    "_non_trainable_variables": ("layers.layer", None),
    "_non_trainable_weights": (None, "engine.base_layer"),
    "_output_mode": ("layers.preprocessing.text_vectorization",) * 2,
    "_outputs_struct": ("ops.function", None),
    "_self_tracked_trackables": (None, "engine.base_layer"),
    "_trainable": ("layers.layer", "engine.base_layer"),
    "_trainable_variables": ("layers.layer", None),
    "_trainable_weights": (None, "engine.base_layer"),
    "_user_loss": ("trainers.compile_utils", None),
    "_user_loss_weights": ("trainers.compile_utils", "engine.compile_utils"),
    "_user_losses": (None, "engine.compile_utils"),
    "global_seed_generator": ("random.seed_generator", None),
    "optimizer": ("trainers.trainer", "engine.training"),
    "quantization_mode": ("layers.layer", None),
}


class Gone(GradscopeError):
    def __init__(self, name: str, where: str) -> None:
        super().__init__(
            f"{where} has no `{name}`, which gradscope relies on.\n"
            "Install a version of Keras and TensorFlow that docs/limits.md lists as tested."
        )


def optional(owner: object, name: str, default: object = None) -> Any:
    """`getattr` with a default, for a name that Keras sets on some objects only."""
    return getattr(owner, known(name), default)


def known(name: str) -> str:
    """The name, once it has been found in the source of each Keras that is in use."""
    for library, module in zip(("keras", "tf_keras"), _HOMES[name], strict=True):
        if module and library in sys.modules and name not in _words(f"{library}.src.{module}"):
            raise Gone(name, f"{library} {sys.modules[library].__version__}")
    return name


def require(owner: object, name: str) -> None:
    """Before replacing an attribute: setting one that nothing reads would do nothing."""
    if name in _HOMES:
        known(name)
    elif name not in vars(owner) and not hasattr(type(owner), name):
        raise Gone(name, getattr(owner, "__name__", type(owner).__name__))


@cache
def _words(module: str) -> frozenset[str]:
    try:
        return frozenset(re.findall(r"\w+", inspect.getsource(importlib.import_module(module))))
    except ImportError:
        return frozenset()
