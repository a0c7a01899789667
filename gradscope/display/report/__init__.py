"""One self-contained HTML page from any results."""

from gradscope.display.report.page import report

__all__ = ["report"]
