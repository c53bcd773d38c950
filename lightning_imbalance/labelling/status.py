"""Where a labelling project stands, in words."""

from collections import Counter

import pandas as pd
import torch

from lightning_imbalance.data.files import SPLITS
from lightning_imbalance.data.label_sets import single_labels
from lightning_imbalance.errors import some_of
from lightning_imbalance.functional.selection import unseen_classes
from lightning_imbalance.labelling.project import DECIDER, Project

_MOST_LISTED, _FEWEST_TO_JUDGE = 20, 5
_SETTLED_AGREEMENT, _LEAST_GAIN = 0.97, 0.01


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
        _coverage(project),
        *filter(None, [disputes(project), _problems(project)]),
    ]
    if reports := project.reports():
        curve = pd.DataFrame(reports).filter(
            regex=r"^(round|labelled_examples|agreement|(cv|val)/(span_f1|macro_f1|balanced_accuracy))$"
        )
        parts.append("Learning curve:\n" + curve.to_string(index=False, float_format="{:.3f}".format, na_rep=""))
        parts.append(" ".join([_outlook(curve), *held_out_caveats(project)]))
    return "\n\n".join(parts)


def held_out_caveats(project: Project, given: pd.DataFrame | None = None) -> list[str]:
    """Say what the scores of a project rest on. ``given`` has the held-out rows that came from labelled files."""
    notes = ["The queried items are no random sample, so their class shares and any cv/ score are not the pool's."]
    for split in ("val", "test"):
        counts = project.class_counts(split)
        if given is not None and len(own := given[given["split"] == split]) and project.task != "tagging":
            counts.update(single_labels(own))
        if counts and (few := [name for name in project.classes() if counts[name] < _FEWEST_TO_JUDGE]):
            notes.append(
                f"The {split} scores cannot judge {some_of(few)}: each has under {_FEWEST_TO_JUDGE} examples there."
            )
    return notes


def _coverage(project: Project) -> str:
    counts, classes = project.class_counts("train"), project.classes()
    missing = [name for name in classes if not counts[name]]
    unseen = unseen_classes(torch.tensor(list(counts.values())))
    return (
        f"{len(counts)} of the {len(classes)} known classes have been found"
        + (f", and not {some_of(missing)}" if missing else "")
        + f". Going by those found only once or twice, about {unseen:.0f} class(es) in the pool are still unseen."
    )


def _outlook(curve: pd.DataFrame) -> str:
    curve = curve.drop_duplicates("labelled_examples")
    if len(curve) < 2:
        return "It is too early to say whether more labels help."
    if "agreement" in curve and pd.notna(agreement := curve["agreement"].iloc[-1]):
        helps, why = agreement < _SETTLED_AGREEMENT, f"left the pool's predictions at an agreement of {agreement:.2f}"
    else:
        gain = curve.filter(regex="^val/.*f1").diff().iloc[-1].max()
        helps, why = gain > _LEAST_GAIN, f"changed the validation F1 by {gain:+.3f}"
    return f"More labels {'still help' if helps else 'seem to help little now'}: the last round {why}."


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
