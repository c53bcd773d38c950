"""Writes a comparison's report."""

from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader

from lightning_imbalance.atomic import write_whole
from lightning_imbalance.reports.results import Results, in_words
from lightning_imbalance.reports.sections import Sections
from lightning_imbalance.reports.spreadsheet import write_csv
from lightning_imbalance.reports.verdict import cautions, verdict


def write_report(results: Results, folder: Path) -> None:
    """Write ``results.csv``, and a ``report.html`` that needs no other file."""
    write_csv(results.runs, folder / "results.csv")
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters.update(cell=_cell, heading=_heading)
    page = environment.get_template("report.html").render(
        title=results.title,
        verdict=verdict(results),
        cautions=cautions(results),
        sections=list(Sections(results)) if results.finished else [],
    )
    write_whole(folder / "report.html", page)


def terminal_summary(results: Results) -> str:
    """Give the main scores and the verdict as plain text."""
    found = verdict(results)
    lines = [
        " ".join([found.answer, *found.reasons]),
        *cautions(results),
        *[f"Next: {found.command}"] * bool(found.command),
    ]
    if results.finished:
        scores = (results.monitor, "balanced_accuracy", "macro_f1", "micro_f1", "accuracy", "macro_span_f1")
        table = results.summary([f"val/{results.monitor}", *(f"test/{name}" for name in dict.fromkeys(scores))])
        lines = [table.to_string(index=False), "", *lines]
    return "\n".join(lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)[:300]


def _heading(name: str) -> str:
    """Spell out our own names, and leave a class's as it is."""
    return name.removeprefix("labelled/") if name.startswith("labelled/") else in_words(name)
