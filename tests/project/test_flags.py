"""Only the command line spells flags. Elsewhere an option is part of a Message."""

import ast
import re
from itertools import pairwise
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "gradscope"
FLAG = re.compile(r"(?<![\w-])(--[a-z][a-z-]*|-o\b)")
COMMAND = re.compile(r"`[^`]*`")
STYLE = re.compile(r"var\(--[\w-]+|--[\w-]+ ?:")  # the variables of CSS
OPTION = re.compile(r"\{-(?:[^{}]|\{[^{}]*\})+\}")


def strings(node, template=False):
    """Each with its line. Those for help() and --help are left out, as are a template's options."""
    match node:
        case ast.Expr(ast.Constant()):
            return
        case ast.Assign([ast.Name(name)]) if name.endswith("HELP"):
            return
        case ast.Constant(str(text)):
            yield node.lineno, OPTION.sub("", text) if template else text
        case ast.JoinedStr(parts):
            yield (
                node.lineno,
                "".join(p.value if isinstance(p, ast.Constant) else "_" for p in parts),
            )
            for part in parts:
                yield from () if isinstance(part, ast.Constant) else strings(part)
        case ast.Call(ast.Name("Message") | ast.Attribute(ast.Name(), "of"), [first, *values]):
            yield from strings(first, template=True)
            for value in values:
                yield from strings(value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings(child, template)


def flags(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):  # a template may be named on the line before its use
        body = getattr(node, "body", None)
        for first, second in pairwise(body if isinstance(body, list) else ()):
            match first:
                case ast.Assign([ast.Name(name)]) if re.search(
                    rf"(Message|\.of)\({name}\b", ast.unparse(second)
                ):
                    first.value = ast.Call(ast.Name("Message"), [first.value], [])
    texts = strings(tree)
    return [(line, f) for line, t in texts for f in FLAG.findall(STYLE.sub("", COMMAND.sub("", t)))]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ('x = "Add --trust."', ["--trust"]),
        ("x = f\"{path}: use -o, or {offer('--y')}\"", ["-o", "--y"]),
        ('x = "Add {--trust}."', ["--trust"]),
        ('x = Message("Add {--trust} or --force {}", "--x")', ["--force", "--x"]),
        ('x = Message("{--x KEY}" if one else "{--slice 0:{}}")', []),
        ('a = "{--x=}"\ny = Message(a)\nb = "{--y=}"\nprint(b)', ["--y"]),
        ('x = f"Run `gradscope show {path} --csv`."', []),
        ('"""For --of."""\nHELP = "gradscope rank --top 3"', []),
    ],
)
def test_the_search_tells_plain_flags_from_others(source, found):
    assert [flag for _, flag in flags(source)] == found


def test_no_plain_string_names_a_flag():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {flag}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if PACKAGE / "cli" not in path.parents and path != PACKAGE / "base" / "messages.py"
        for line, flag in flags(path.read_text())
    ]
    assert not found, "\n".join(found)
