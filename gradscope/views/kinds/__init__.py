"""A module for each kind of result. Its `View` names the command whose results it shows."""

import importlib
import pkgutil

from gradscope.store import Stored
from gradscope.views.view import VIEWS, View


def view_of(result: Stored) -> View:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return VIEWS.get(result.attrs.get("command", ""), View)(result)
