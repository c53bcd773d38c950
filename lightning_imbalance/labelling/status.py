"""Where a labelling project stands, in words."""

from collections import Counter

import pandas as pd

from lightning_imbalance.data.files import SPLITS
from lightning_imbalance.labelling.project import DECIDER, Project

_MOST_LISTED = 20


def describe(project: Project) -> str:
    """Give the counts by status and by class, what needs attention, and the learning curve."""
    asked, verdicts = project.asked(), project.verdicts()
    statuses: Counter[tuple[str, str]] = Counter((status, asked[key]["split"]) for key, (status, _) in verdicts.items())
    labels = Counter({(name, split): count for split in SPLITS for name, count in project.class_counts(split).items()})
    budget = "".join(f" of a budget of {event['items']:,}" for event in list(project.ledger.of_kind("budget"))[-1:])
    parts = [
        f"{len(asked):,} items asked about{budget}.",
        _table(statuses, ["labelled", "pending", "skipped", "disputed"]),
        _table(labels, project.classes()),
        *filter(None, [disputes(project), _problems(project)]),
    ]
    if reports := project.reports():
        curve = pd.DataFrame(reports).filter(
            regex=r"^(round|labelled_examples|val/(span_f1|macro_f1|balanced_accuracy))$"
        )
        parts.append(
            "Learning curve, on validation data:\n" + curve.to_string(index=False, float_format="{:.3f}".format)
        )
    return "\n\n".join(parts)


def disputes(project: Project) -> str:
    """List the items on which people disagree, with the way to settle them."""
    latest, disputed = project.latest_answers(), project.with_status("disputed")
    lines = [
        f"  {item.id} {item.input[:60]!r}: "
        + "; ".join(f"{by} says {a['value']}" for by, a in sorted(latest[item.id].items()))
        for item in disputed[:_MOST_LISTED]
    ]
    how = f"Put the right answers in a file in {project.folder / 'answers' / DECIDER}"
    return "\n".join([f"{len(disputed)} item(s) wait for a decision. {how}:", *lines]) if disputed else ""


def _problems(project: Project) -> str:
    problems = [f"  {problem}" for _, problem, _ in project.problems()]
    return "\n".join([f"{len(problems)} row(s) could not be used:", *problems[:_MOST_LISTED]]) if problems else ""


def _table(counts: Counter[tuple[str, str]], rows: list[str]) -> str:
    return pd.DataFrame([[counts[row, split] for split in SPLITS] for row in rows], rows, SPLITS).to_string()
