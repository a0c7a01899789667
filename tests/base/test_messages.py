"""A message spells its options for whoever shows it, and leaves users' text alone."""

import pickle

import pytest

from gradscope.base.messages import Message, Option, with_keywords


@pytest.mark.parametrize(
    ("message", "flags", "keywords"),
    [
        (Message("Use {--of class:true}."), "Use --of class:true.", "Use of='class:true'."),
        (Message("{--batch-size=} or {-o=}"), "--batch-size or -o", "batch_size= or output="),
        (Message("{--trust}, {--no-header}"), "--trust, --no-header", "trust=True, header=False"),
        (Message("{--scale 1/{}} {{}}", 255), "--scale 1/255 {}", "scale=1/255 {}"),
        (Message("{} has {:,}", "a --x {}", 1000), "a --x {} has 1,000", "a --x {} has 1,000"),
        (Message("{--x {}}", "{--y}"), "--x {--y}", "x='{--y}'"),
        (
            "--a: " + Message("({})", Message("{}", Option("y"))) + "{}",
            "--a: (--y){}",
            "--a: (y=){}",
        ),
        (Message("{--x=} {--id=}").renamed({"x": "query_x"}), "--query-x --id", "query_x= id="),
    ],
)
def test_options_are_spelled_as_flags_or_keywords(message, flags, keywords):
    for copy in (message, pickle.loads(pickle.dumps(message))):
        assert (copy, with_keywords(copy)) == (flags, keywords)
