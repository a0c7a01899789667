"""One self-contained HTML page from any results."""

from gradscope.views.report.page import report

__all__ = ["report"]
