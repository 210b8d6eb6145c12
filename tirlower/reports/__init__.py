"""Explanations of a lowering, as data and as one self-contained HTML page."""

from tirlower.reports.explanation import Explanation, explain
from tirlower.reports.page import render, write_report

__all__ = ["Explanation", "explain", "render", "write_report"]
