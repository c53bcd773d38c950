"""Checks what people sent back, and mends what has only one reading."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lightning_imbalance.data.classes import spelling_key
from lightning_imbalance.data.words import word_offsets
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling.items import Item, Task

SKIP = "(skip)"
"""The label for "I cannot say"."""
NOTHING = "(nothing)"
"""The answer for "I have read this, and it has no spans" or "no labels", in a tool that cannot say so itself."""
_VARIABLE = re.compile(r"\$[\w\[\].{}]+")  # what Label Studio takes for a field of the task


@dataclass
class Answer:
    """One row of a file that came back.

    Attributes:
        where: Its file and row.
        value: A class or a list of them; for tagging a list of ``(start, end, type)``, each optionally followed by
            the text that it covers; ``SKIP``; or ``None`` for a row that is there with no answer.
        by: Who gave it, if the file says.
        at: When, if the file says.
        task: The number of its task in Label Studio.
    """

    where: str
    id: str
    value: Any
    by: str | None = None
    at: str | None = None
    task: int | None = None


@dataclass
class Checker:
    """Turns answers' values into labels. It gathers the classes that are new, and notes on what it has mended."""

    task: Task
    classes: list[str]
    multi_label: bool = False
    notes: list[str] = field(default_factory=list)

    def label(self, answer: Answer, item: Item) -> Any:
        """Give a class, a sorted list of classes or spans, or ``SKIP``. Refuse what has no one reading."""
        values = answer.value if isinstance(answer.value, list | tuple) else [answer.value]
        if any(isinstance(value, str) and _key(value) == SKIP for value in values):
            return SKIP
        if self.task == "tagging":
            return self._spans(values, item.input, answer.where)
        if self.multi_label:
            return self._choices(values, answer.where)
        if len(values) != 1 or not isinstance(values[0], str | int):
            raise DataError(f"{values} is not exactly one class")
        return self._known(str(values[0]), answer.where)

    def _choices(self, values: Any, where: str) -> list[str]:
        if not all(isinstance(value, str | int) for value in values):
            raise DataError(f"{values} is not a list of classes")
        names = list(map(str, values))
        for separator in ";|,":  # a known name may hold one
            names = [part for name in names for part in ([name] if self._is_known(name) else name.split(separator))]
        names = [name.strip() for name in names if name.strip()]
        if NOTHING in map(_key, names):
            if len(names) > 1:
                raise DataError(f"it is marked {NOTHING}, and yet has labels")
            return []
        return sorted({self._known(name, where) for name in names})

    def _is_known(self, label: str) -> bool:
        return _key(label) in map(_key, self.classes)

    def _spans(self, values: Any, text: str, where: str) -> Any:
        if not all(_is_span(value) for value in values):
            raise DataError(f"{values} is not a list of [start, end, type]")
        kinds = {_key(value[2]) for value in values}
        if SKIP in kinds:
            return SKIP
        if NOTHING in kinds:
            if len(kinds) > 1:
                raise DataError(f"it is marked {NOTHING}, and yet has spans")
            return []
        placed = sorted({(*self._on_words(value, text, where), value[2]) for value in values})
        if any(before[1] > after[0] for before, after in pairwise(placed)):
            raise DataError("two of its spans overlap")
        return [[start, end, self._known(kind, where)] for start, end, kind in placed]

    def _on_words(self, span: Any, text: str, where: str) -> tuple[int, int]:
        start, end = _in_code_points(span, text)
        words = [(a, b) for a, b in word_offsets(text, "words") if a < end and start < b]
        if not words or not 0 <= start < end <= len(text):
            raise DataError(f"the span from {start} to {end} covers no word of the text")
        if text[words[0][0] : words[-1][1]] != text[start:end].strip():
            self.notes.append(
                f"{where}: widened {text[start:end]!r} to whole words, {text[words[0][0] : words[-1][1]]!r}."
            )
        return words[0][0], words[-1][1]

    def _known(self, label: str, where: str) -> str:
        if label in self.classes:
            return label
        if len(alike := [name for name in self.classes if _key(name) == _key(label)]) > 1:
            raise DataError(f"{label!r} could be any of {alike}")
        if alike:
            self.notes.append(f"{where}: read {label!r} as {alike[0]!r}.")
            return alike[0]
        if garbled := [name for name in self.classes if _VARIABLE.sub("undefined", name) == label]:
            raise DataError(
                f"Label Studio wrote {label!r} for one of {garbled}: give it today's label-studio.xml, and answer again"
            )
        if not (label := " ".join(label.split())):
            raise DataError("a label is empty")
        self.classes.append(label)
        self.notes.append(f"{where}: {label!r} is a new class. If that is a slip, correct the answer.")
        return label


def _key(label: str) -> str | float:
    return spelling_key("".join(label.split()))


def _is_span(value: Any) -> bool:
    return isinstance(value, list | tuple) and [type(part) for part in value[:3]] == [int, int, str]


def _in_code_points(span: Any, text: str) -> tuple[int, int]:
    """A browser may have counted an emoji as two characters. The covered text, where it is given, tells."""
    start, end, _, *covered = span
    units = text.encode("utf-16-le", "surrogatepass")
    recounted = [len(units[: 2 * max(offset, 0)].decode("utf-16-le", "ignore")) for offset in (start, end)]
    for first, last in ((start, end), recounted):
        if (
            not covered
            or covered[0] is None
            or text[first:last].split() == str(covered[0]).replace("\\n", "\n").split()
        ):
            return first, last
    raise DataError(f"the text from {start} to {end} is {text[start:end]!r}, not {covered[0]!r}")
