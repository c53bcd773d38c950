"""Takes the files that people have sent back into the ledger."""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from lightning_imbalance.data.files import files_under
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling import doccano, label_studio, sheet
from lightning_imbalance.labelling.answers import SKIP, Answer, Checker
from lightning_imbalance.labelling.ledger import Event, timestamp
from lightning_imbalance.labelling.project import Project


def take_in_files(project: Project, encoding: str) -> list[str]:
    """Read every file that is new or has changed, and give the messages for the user."""
    messages = []
    for path in _answer_files(project.folder):
        name, digest = path.relative_to(project.folder).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()
        person = _person_by_folder(Path(name))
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
        file = {"event": "file", "name": name, "person": person, "sha256": digest}
        if own or any(answer.value is not None for answer in answers) or _withdrawals(project, answers, file):
            messages += take_in(project, answers, file)
        elif path.parent != project.folder:  # a request that nobody has filled in yet is no surprise
            messages.append(f"{name} holds no answers.")
    return messages


def take_in(project: Project, rows: list[Answer], file: Event | None = None) -> list[str]:
    """Add the valid answers that say something new, and take back those that are gone, in one step."""
    checker = Checker(project.task, project.classes(), project.multi_label)
    asked, latest = project.asked(), project.latest_answers()
    events, problems = [], {}
    for answer in sorted((row for row in rows if row.value is not None), key=lambda answer: answer.at or ""):
        try:
            if answer.id not in asked:
                raise DataError(f"no item has the id {answer.id!r}")
            value = checker.label(answer, project.item(asked[answer.id]))
        except DataError as error:
            problems[f"{answer.where}: left out, because {error}."] = answer.id
            continue
        own = latest.setdefault(answer.id, {})
        if _says_more(value, answer.at, own.get(str(answer.by))):
            event = {"event": "answer", "id": answer.id, "value": value, "by": answer.by, "at": answer.at}
            own[str(answer.by)] = (
                event | {"from": answer.where} | ({} if answer.task is None else {"task": answer.task})
            )
            events.append(own[str(answer.by)])
    if file is None:
        project.ledger.add(events)
        return [*checker.notes, *problems]
    withdrawn, present = _withdrawals(project, rows, file), {row.id for row in rows}
    answered = {row.id for row in rows if row.value is not None}
    mended = [
        problem
        for earlier, problem, key in project.problems()
        if key in answered or (key in present and _is_same_source(earlier["name"], file["name"]))
    ]
    record = {**file, "problems": list(problems), "problem_ids": list(problems.values()), "mended": mended}
    project.ledger.add([*events, *withdrawn, record])
    taken_back = f", and took back {len(withdrawn)} that it no longer has" if withdrawn else ""
    return [f"{file['name']}: took in {len(events)} answer(s){taken_back}.", *checker.notes, *problems]


def _says_more(value: object, at: str | None, standing: Event | None) -> bool:
    if standing is None or standing["value"] == SKIP:
        return standing is None or value != SKIP
    return value not in (SKIP, standing["value"]) and standing["at"] <= (at or "9")


def _withdrawals(project: Project, rows: list[Answer], file: Event) -> list[Event]:
    """Find the answers that were deleted or cleared: their row has come again from the same place, without them."""
    answered, latest = {(row.id, row.by) for row in rows if row.value is not None}, project.latest_answers()
    is_label_studio = file["name"].lower().endswith(".json")
    gone = {
        (row.id, by): {"event": "withdrawn", "id": row.id, "by": by, "at": row.at, "from": row.where}
        for row in rows
        if row.value is None
        for by, standing in latest.get(row.id, {}).items()
        if (row.id, by) not in answered
        and standing["at"] <= row.at
        and _is_same_source(standing["file"], file["name"])
        and (not is_label_studio or standing.get("task") in (None, row.task))
    }
    return list(gone.values())


def _is_same_source(earlier: str, later: str) -> bool:
    """A sheet is edited in place. A tool exports anew: Label Studio for all its people, and doccano a file for each."""
    first, second = (
        (
            path.suffix.lower(),
            _person_by_folder(path),
            {".json": "", ".jsonl": path.stem}.get(path.suffix.lower(), path),
        )
        for path in (Path(earlier), Path(later))
    )
    return first == second


def _person_by_folder(name: Path) -> str | None:
    """Give the name of a file's folder within ``answers``, unless it is only where an export was unzipped."""
    folders = [part for part in name.parts[1:-1] if name.suffix != ".jsonl" or not doccano.is_unzipped_export(part)]
    return folders[-1] if folders else None


def _answer_files(folder: Path) -> list[Path]:
    """List the requests, which may have been filled in where they are, and all that is under ``answers``."""
    files = [path for suffix in (".csv", ".xlsx", ".jsonl") for path in folder.glob(f"round-*{suffix}")]
    files += files_under(folder / "answers") if (folder / "answers").is_dir() else []
    return sorted(files, key=lambda path: (path.stat().st_mtime_ns, path))


def _read(path: Path, project: Project, encoding: str) -> Iterator[Answer]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return label_studio.read_answers(path, "utf-8", project.form)
    if suffix == ".jsonl":
        return doccano.read_answers(path, "utf-8")
    if suffix not in (".csv", ".tsv", ".xlsx"):
        raise DataError(
            "answers must be .csv, .tsv, .xlsx, doccano's .jsonl or Label Studio's .json. Unzip an archive."
        )
    return sheet.read_answers(path, encoding)
