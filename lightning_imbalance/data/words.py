"""Between raw text with character offsets, and words with one tag each."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import regex

WordRule = Literal["words", "characters"]
Span = tuple[int, int, str]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[\w--[{_UNSPACED}\p{{Variation_Selector}}\u200d]]+"
_RULES = {
    "characters": regex.compile(r"(?=\S)\X"),
    "words": regex.compile(
        rf"https?://[!-~]+|[@#]?{_LETTERS}(?:(?<=\d)[.,:](?=\d){_LETTERS})*|['’]s\b|(?=\S)\X", regex.V1
    ),
}


def word_offsets(text: str, rule: WordRule) -> list[tuple[int, int]]:
    """Find the words of a text. Under either rule, each character of a script without spaces is a word.

    Example:
        >>> text = "Ann's  1.5 km, 北京"
        >>> [text[start:end] for start, end in word_offsets(text, "words")]
        ['Ann', "'s", '1.5', 'km', ',', '北', '京']
    """
    return [match.span() for match in _RULES[rule].finditer(text)]


def text_and_offsets(item: str | Sequence[str], rule: WordRule) -> tuple[str, list[tuple[int, int]]]:
    """Find the words of a text; or join words that are given into a text, with spaces unless they are characters."""
    if isinstance(item, str):
        return item, word_offsets(item, rule)
    gap = "" if rule == "characters" else " "
    ends = accumulate(len(word) + len(gap) for word in item)
    return gap.join(item), [(end - len(gap) - len(word), end - len(gap)) for word, end in zip(item, ends, strict=True)]


def spans_of(tags: Sequence[str | None]) -> list[Span]:
    """Read ``(first word, word after the last, type)`` from tags in IOB1, BIO, BIOES, BMES or BILOU.

    Example:
        >>> spans_of(["I-A", "I-A", "B-A", "O", "S-B", "S-B"])
        [(0, 2, 'A'), (2, 3, 'A'), (4, 5, 'B'), (5, 6, 'B')]
    """
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        if tag is None or tag == "O":
            open_type = None
            continue
        kind = tag[2:] or "span"
        if tag[0] in "IMEL" and kind == open_type:
            spans[-1] = spans[-1][0], position + 1, kind
        else:
            spans.append((position, position + 1, kind))
        open_type = kind if tag[0] in "BIM" else None
    return spans


def as_bio(tags: Sequence[str | None]) -> list[str | None]:
    """Rewrite tags of any scheme as BIO. ``None``, for an unlabelled word, stays."""
    bio: list[str | None] = [None if tag is None else "O" for tag in tags]
    for start, end, kind in spans_of(tags):
        # After an unlabelled word, an inner tag may well continue a span.
        continues = start and tags[start - 1] is None and str(tags[start])[0] in "IMEL"
        bio[start:end] = [f"{'I' if continues else 'B'}-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return bio


def spans_in_text(tags: Sequence[str], offsets: Sequence[tuple[int, int]]) -> list[Span]:
    """Give the spans of tagged words as character offsets."""
    return [(offsets[start][0], offsets[end - 1][1], kind) for start, end, kind in spans_of(tags)]


def tagged_words(text: str, spans: Sequence[Sequence[Any]] | None) -> tuple[list[str], list[str | None]]:
    """Split a text into words, with BIO tags for the spans at these character offsets. ``None`` gives no tags."""
    edges = sorted({edge for start, end, _ in spans or () for edge in (start, end)})
    offsets = [  # a span may end within a word
        part
        for first, last in word_offsets(text, "words")
        for part in pairwise([first, *(edge for edge in edges if first < edge < last), last])
    ]
    tags: list[str | None] = [None if spans is None else "O"] * len(offsets)
    for start, end, kind in spans or ():
        inside = [place for place, (first, last) in enumerate(offsets) if first < end and start < last]
        for place in inside:
            tags[place] = f"{'B' if place == inside[0] else 'I'}-{kind}"
    return [text[start:end] for start, end in offsets], tags
