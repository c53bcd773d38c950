"""What a ledger says: what was asked, and which answers stand."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import fields
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from lightning_imbalance.data.classes import ordered_names
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.labelling.answers import SKIP
from lightning_imbalance.labelling.doccano import is_unzipped_export
from lightning_imbalance.labelling.items import Form, Item, Task
from lightning_imbalance.labelling.ledger import Event, Ledger

Status = Literal["labelled", "pending", "skipped", "disputed"]
DECIDER = "decisions"
"""Answers by this name settle an item, whatever others say and whenever they said it."""


class Project:
    """A labelling folder. ``task`` may be left out for one that has a ledger already."""

    def __init__(self, folder: str | Path, task: Task | None = None, writes: bool = True) -> None:
        self.folder = Path(folder).expanduser()
        self.ledger = Ledger(self.folder, writes)
        known = next((event["task"] for event in self.ledger.of_kind("classes")), task)
        if known is None:
            raise ConfigurationError(
                f"{self.folder} has no ledger. Give the folder that `fit` had as its labels_folder."
            )
        if task not in (None, known):
            raise ConfigurationError(f"{self.folder} holds labels for the task {known!r}, not {task!r}.")
        self.task: Task = known

    @property
    def multi_label(self) -> bool:
        """Whether people may choose any number of classes for an item."""
        return any(event.get("multi_label") for event in self.ledger.of_kind("classes"))

    @property
    def form(self) -> Form:
        """What people are asked."""
        return Form(self.task, self.classes(), self.multi_label)

    def declare(self, classes: list[str], multi_label: bool = False) -> None:
        """Record the classes that people may choose from, and the first time whether they may choose several."""
        if multi_label and not self.multi_label and (self._declared() or self.task == "tagging"):
            raise ConfigurationError(f"{self.folder} is not for several classes an item. Choose another labels_folder.")
        if new := [name for name in classes if name not in self._declared()]:
            kind = {"multi_label": True} if multi_label else {}
            self.ledger.add([{"event": "classes", "task": self.task, "names": new, **kind}])

    def classes(self) -> list[str]:
        """List the declared classes, and those that people have brought in and not taken back."""
        values = [answer["value"] for own in self.latest_answers().values() for answer in _counting(own)]
        return ordered_names({*self._declared(), *(name for value in values for name in _names_in(value))} - {SKIP})

    def asked(self) -> dict[str, Event]:
        """Give the question about each item that has been asked about, oldest first."""
        return {event["id"]: event for event in self.ledger.of_kind("asked")}

    def ask(self, items: list[Item], split: str, number: int) -> None:
        """Record that these items are being asked about, in round ``number``."""
        self.ledger.add([{"event": "asked", "round": number, "split": split, **vars(item)} for item in items])

    @staticmethod
    def item(question: Event) -> Item:
        """Give the item of a question."""
        return Item(**{field.name: question[field.name] for field in fields(Item) if field.name in question})

    def latest_answers(self) -> dict[str, dict[str, Event]]:
        """Give each person's latest answer on each item, unless they took it back. A skip never replaces a label."""
        latest: dict[str, dict[str, Event]] = defaultdict(dict)
        for event in sorted(self._answers(), key=lambda event: event["at"]):
            own = latest[event["id"]]
            if event["event"] == "withdrawn":
                own.pop(event["by"], None)
            elif event["value"] != SKIP or event["by"] not in own:
                own[event["by"]] = event
        return dict(latest)

    def problems(self) -> list[tuple[Event, str, str | None]]:
        """List the rows that could not be used and are still unmended: each one's file, its message and its item."""
        files = list(self.ledger.of_kind("file"))
        found = []
        for file in {file["name"]: file for file in files}.values():
            if (self.folder / file["name"]).exists():
                mended = {problem for later in files[files.index(file) + 1 :] for problem in later.get("mended", ())}
                rows = zip_longest(file["problems"], file.get("problem_ids", ()))
                found += [(file, problem, key) for problem, key in rows if problem not in mended]
        return found

    def verdicts(self) -> dict[str, tuple[Status, Any]]:
        """Give the status of every item that has been asked about, with its label if it has one."""
        latest = self.latest_answers()
        return {key: _verdict(_counting(latest.get(key, {}))) for key in self.asked()}

    def labels(self) -> dict[str, Any]:
        """Give the label of every item that has one."""
        return {key: label for key, (status, label) in self.verdicts().items() if status == "labelled"}

    def class_counts(self, split: str) -> Counter[str]:
        """Count a split's labelled items of each class, or its spans of each type."""
        asked = self.asked()
        return Counter(
            name for key, label in self.labels().items() if asked[key]["split"] == split for name in _names_in(label)
        )

    def with_status(self, wanted: Status) -> list[Item]:
        """List the items that have this status."""
        asked = self.asked()
        return [self.item(asked[key]) for key, (status, _) in self.verdicts().items() if status == wanted]

    def reports(self) -> list[dict[str, float]]:
        """Give the latest report of each round."""
        by_round = {event["scores"]["round"]: event["scores"] for event in self.ledger.of_kind("report")}
        return [by_round[number] for number in sorted(by_round)]

    def keep_only(self, checkpoint: Path) -> None:
        """Record the project's newest checkpoint, and delete the one that it replaces, unless that has been changed."""
        earlier = list(self.ledger.of_kind("checkpoint"))[-1:]
        self.ledger.add([{"event": "checkpoint", "path": str(checkpoint.resolve()), "sha256": _digest(checkpoint)}])
        for event in earlier:
            path = Path(event["path"])
            if path.is_file() and not path.samefile(checkpoint) and _digest(path) == event["sha256"]:
                path.unlink()

    def _answers(self) -> Iterator[Event]:
        """Go through the answers and withdrawals, each with the ``file`` whose record was added along with it."""
        waiting: list[Event] = []
        for event in [*self.ledger.events, {}]:
            if event.get("event") in ("answer", "withdrawn"):
                waiting.append(event)
                continue
            file = Path(event["name"]) if event.get("event") == "file" else None
            for own in waiting:
                is_its = file is not None and own["from"].startswith(f"{file.name}, ")
                # Version 0.1 took the folder of an unzipped export for a person.
                is_folder = is_its and file.suffix == ".jsonl" and is_unzipped_export(own["by"])  # type: ignore[union-attr]
                yield {**own, "file": event["name"] if is_its else "", "by": file.stem if is_folder else own["by"]}  # type: ignore[union-attr]
            waiting = []

    def _declared(self) -> set[str]:
        return {name for event in self.ledger.of_kind("classes") for name in event["names"]}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _names_in(label: Any) -> list[str]:
    return [label] if isinstance(label, str) else [own if isinstance(own, str) else own[2] for own in label]


def _counting(answers: dict[str, Event]) -> list[Event]:
    return [answers[DECIDER]] if DECIDER in answers else list(answers.values())


def _verdict(answers: list[Event]) -> tuple[Status, Any]:
    labels = {json.dumps(answer["value"]): answer["value"] for answer in answers if answer["value"] != SKIP}
    if len(labels) == 1:
        return "labelled", next(iter(labels.values()))
    return "disputed" if labels else "skipped" if answers else "pending", None
