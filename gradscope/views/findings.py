"""The findings of `gradscope doctor`."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from gradscope.base.text import counted, labelled, plain
from gradscope.store import Stored

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
_ROWS_SHOWN = 10


def findings_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    findings = result.records["findings"]
    for finding in findings:
        yield headline(finding)
        parts: list[RenderableType] = [plain(finding["message"])]
        if finding["examples"]:
            parts.append(labelled("Rows:", rows_text(finding, full), "bold"))
        parts.append(labelled("Try: ", finding["advice"], "bold"))
        for part in parts:
            yield Padding(part, (0, 0, 0, 2), expand=False)
        yield Text()
    severities = [finding["severity"] for finding in findings]
    counts = ", ".join(counted(severities.count(s), s) for s in _STYLES if s in severities)
    if set(severities) <= {"note"}:
        yield plain(f"No problems found{f' ({counts})' if counts else ''}.", "bold green")
    else:
        yield plain(f"Found {counts}.", "bold")


def headline(finding: dict[str, Any]) -> Text:
    label = plain(f"{finding['severity']}: {finding['code']}", _STYLES.get(finding["severity"], ""))
    return Text.assemble(label, " in ", plain(finding["where"], "bold"))


def rows_text(finding: dict[str, Any], full: bool) -> str:
    shown = finding["examples"][: None if full else _ROWS_SHOWN]
    more = finding.get("example_count", len(finding["examples"])) - len(shown)
    if names := finding.get("example_names"):
        shown = [f"{row} ({name})" for row, name in zip(shown, names, strict=False)]
    return ", ".join(map(str, shown)) + (f" and {more:,} more" if more else "")
