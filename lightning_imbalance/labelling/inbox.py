"""Takes the files that people have sent back into the ledger."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from lightning_imbalance.data.files import files_under
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling import doccano, label_studio, sheet
from lightning_imbalance.labelling.answers import Answer, Checker
from lightning_imbalance.labelling.ledger import Event, timestamp
from lightning_imbalance.labelling.project import Project


def take_in_files(project: Project, encoding: str) -> list[str]:
    """Read every file that is new or has changed, and give the messages for the user."""
    messages = []
    for path in _answer_files(project.folder):
        name, digest = path.relative_to(project.folder).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()
        person = path.parent.name if name.count("/") > 1 else None
        known = list(project.ledger.of_kind("file"))
        own = [event["sha256"] for event in known if event["name"] == name]
        # A copy under another name is the same answers again, unless it is in another person's folder.
        is_copy = not own and any(event["sha256"] == digest and event["person"] == person for event in known)
        if own[-1:] == [digest] or is_copy:
            continue
        try:
            answers = list(_read(path, project, encoding))
        except DataError as error:
            messages.append(f"Could not read {name}: {error}")
            continue
        saved_at = timestamp(datetime.fromtimestamp(path.stat().st_mtime))
        for answer in answers:
            answer.by, answer.at = person or answer.by or path.stem, answer.at or saved_at
        if answers:
            file = {"event": "file", "name": name, "person": person, "sha256": digest}
            messages += take_in(project, answers, file)
        elif path.parent != project.folder:  # a request that nobody has filled in yet is no surprise
            messages.append(f"{name} holds no answers.")
    return messages


def take_in(project: Project, answers: Iterable[Answer], file: Event | None = None) -> list[str]:
    """Add the valid answers that say something new, in one step with their file's record."""
    checker, asked, latest = Checker(project.task, project.classes()), project.asked(), project.latest_answers()
    events, problems = [], []
    for answer in sorted(answers, key=lambda answer: answer.at or ""):
        try:
            if answer.id not in asked:
                raise DataError(f"no item has the id {answer.id!r}")
            value = checker.label(answer, project.item(asked[answer.id]))
        except DataError as error:
            problems.append(f"{answer.where}: left out, because {error}.")
            continue
        own = latest.setdefault(answer.id, {})
        if answer.by not in own or (own[answer.by]["value"] != value and own[answer.by]["at"] <= (answer.at or "9")):
            own[str(answer.by)] = {"event": "answer", "id": answer.id, "value": value, "by": answer.by, "at": answer.at}
            events.append({**own[str(answer.by)], "from": answer.where})
    project.ledger.add([*events, *([] if file is None else [{**file, "problems": problems}])])
    taken = [f"{file['name']}: took in {len(events)} answer(s)."] if file is not None else []
    return [*taken, *checker.notes, *problems]


def _answer_files(folder: Path) -> list[Path]:
    """List the requests, which may have been filled in where they are, and all that is under ``answers``."""
    files = [path for suffix in (".csv", ".xlsx", ".jsonl") for path in folder.glob(f"round-*{suffix}")]
    files += files_under(folder / "answers") if (folder / "answers").is_dir() else []
    return sorted(files, key=lambda path: (path.stat().st_mtime_ns, path))


def _read(path: Path, project: Project, encoding: str) -> Iterator[Answer]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return label_studio.read_answers(path, "utf-8", project.task)
    if suffix == ".jsonl":
        return doccano.read_answers(path, "utf-8")
    if suffix not in (".csv", ".tsv", ".xlsx"):
        raise DataError(
            "answers must be .csv, .tsv, .xlsx, doccano's .jsonl or Label Studio's .json. Unzip an archive."
        )
    return sheet.read_answers(path, encoding)
