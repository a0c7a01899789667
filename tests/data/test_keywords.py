"""The errors of data name flags on the command line, and keywords in Python."""

import re

import pandas as pd
import pytest

from gradscope.base.errors import GradscopeError
from gradscope.base.public import keyword_errors
from gradscope.data import Input, Output, Signature
from tests.data.support import X, Y, signature, whole

ARRAYS = {"x": X, "y": Y}
TABLE = pd.DataFrame(X, columns=list("abcd"))
THREE = Signature((Input("in", (4,)),), (Output("out", (3,), "sparse", classes=3),))
TWO = Signature((Input("p", (2,)), Input("q", (2,))), (Output("out", (3,), "sparse"),), "required")


@pytest.mark.parametrize(
    ("data", "options", "flag", "keyword"),
    [
        ({"x": X}, {}, "--y KEY or --y FILE.npy", "y='KEY' or y='FILE.npy'"),
        (ARRAYS | {"more": X}, {"sig": signature((5,))}, "with --x.", "with x=."),
        ({"x": X, "label": Y, "target": Y}, {}, "--y KEY", "y='KEY'"),
        (ARRAYS, {"x": ("other=x",)}, "--x other=x does not name a further input", "x='other=x'"),
        (ARRAYS, {"y": ("other=y",)}, "further output", "every y= as"),
        (ARRAYS | {"n": X}, {"id": "n"}, "--id needs", "id= needs"),
        (ARRAYS, {"sig": THREE, "classes": "a,b,c,d"}, "--classes names 4", "classes= names 4"),
        (ARRAYS, {"class_weight": "9=1"}, "--class-weight names", "class_weight= names"),
        (ARRAYS, {"rows": "99"}, "--rows wrong", "rows='wrong'"),
        (ARRAYS, {"slice": "50:"}, "--slice 50:", "slice='50:'"),
        (ARRAYS, {"sig": signature(loss="categorical")}, "--loss sparse_", "loss='sparse_"),
        (TABLE, {}, "with --y COLUMN.", "with y='COLUMN'."),
        (TABLE, {"x": ("e",)}, "--x or --y COLUMN", "x= or y='COLUMN'"),
        (TABLE.assign(label=Y, target=Y), {}, "--y COLUMN", "y='COLUMN'"),
        (TABLE.assign(y=Y), {"x": ("a,b",)}, "--x COLUMN", "x='COLUMN'"),
        (TABLE.assign(y=Y), {"sig": TWO}, "--x INPUT=COLUMN,COLUMN.", "x='INPUT=COLUMN,COLUMN'."),
    ],
)
def test_an_error_names_the_callers_own_options(data, options, flag, keyword):
    with pytest.raises(GradscopeError) as caught, keyword_errors():
        whole(data, **options)
    assert flag in caught.value.message
    assert keyword in str(caught.value) and not re.search("--[a-z]", str(caught.value))
