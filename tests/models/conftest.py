import importlib

import pytest


@pytest.fixture
def lib(request):
    """The Keras named by an indirect parameter."""
    return importlib.import_module(request.param)
