"""The things that people are asked about, each with an id that depends only on its content."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import regex

Task = Literal["text", "image", "tagging"]
_CONTEXT = 300  # characters on each side

# A sentence ends at a line break, a Chinese full stop, or a Latin one that no abbreviation or small letter belies.
_BOUNDARY = regex.compile(
    r"\n|(?<=[。！？][”’」』）]*)(?![。！？”’」』）])"
    r"|(?<=[.!?][\"'”’)]*)(?<!\b(?:\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|vs|No)\.)\s+(?![\s\p{Ll}])"
)


@dataclass
class Item:
    """A text, a sentence or an image.

    Attributes:
        id: Stays the same when the pool is reordered or extended.
        input: The text, or the image's path.
        origins: Every place where it occurs: the ``post``'s id, and for a sentence its ``start`` and ``end`` there.
        suggestion: What the model takes the label to be: a class, or a list of them or of ``[start, end, type]``.
        confidence: The model's confidence in that.
        post: For a sentence, the part of its post around it, if there is more.
    """

    id: str
    input: str
    origins: list[dict[str, Any]] = field(default_factory=list)
    suggestion: Any = None
    confidence: float | None = None
    post: str = ""


@dataclass(frozen=True)
class Form:
    """What people are asked: the kind of item, the classes to choose from, and whether they may choose several."""

    task: Task
    classes: list[str]
    multi_label: bool = False


def items_of(task: Task, posts: Iterable[tuple[str, str]]) -> dict[str, Item]:
    """Turn each post's id and input into items. Duplicates become one."""
    items: dict[str, Item] = {}
    for post, content in posts:
        parts = (
            [(content, {})]
            if task != "tagging"
            else [(content[a:b], {"start": a, "end": b}) for a, b in sentences_in(content)]
        )
        for text, place in parts:
            if text.strip():
                key = _id_of(Path(text).read_bytes()) if task == "image" else text_id(text)
                stored = str(Path(text).absolute()) if task == "image" else text
                around = content[max(place["start"] - _CONTEXT, 0) : place["end"] + _CONTEXT] if len(parts) > 1 else ""
                items.setdefault(key, Item(key, stored, post=around)).origins.append({"post": post, **place})
    return items


def text_id(text: str) -> str:
    """Give a text's id. Neither case nor spacing changes it."""
    return _id_of(" ".join(text.casefold().split()).encode("utf-8", "surrogatepass"))


def sentences_in(text: str) -> Iterator[tuple[int, int]]:
    """Find the sentences of a post, without the spaces around them.

    Example:
        >>> text = "Dr. Lee left.  Really?! 好。再见"
        >>> [text[start:end] for start, end in sentences_in(text)]
        ['Dr. Lee left.', 'Really?!', '好。', '再见']
    """
    start = 0
    for end, following in [*(match.span() for match in _BOUNDARY.finditer(text)), (len(text), 0)]:
        if sentence := text[start:end].strip():
            first = text.index(sentence, start)
            yield first, first + len(sentence)
        start = following


def _id_of(content: bytes) -> str:
    return "i" + hashlib.sha256(content).hexdigest()[:16]  # the letter keeps a spreadsheet from reading a number
