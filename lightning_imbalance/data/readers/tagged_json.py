"""Tagged sentences as records: words with their tags, or a text with the offsets of its spans."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from lightning_imbalance.data.readers.conll import TAG, Sentence
from lightning_imbalance.data.words import Span, tagged_words
from lightning_imbalance.errors import DataError, some_of

_WORD_KEYS = ("tokens", "words")
_TAG_KEYS = ("tags", "ner_tags", "labels")
_SPAN_KEYS = ("entities", "spans", "label", "labels")
_SPAN_PARTS = (("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "tag"))


def read_tagged_records(
    records: Iterable[tuple[int, dict[str, Any]]], path: Path, tag_key: str | None, tag_names: list[str] | None
) -> Iterator[Sentence]:
    """Read ``{"tokens": ["Ann", "left"], "tags": ["B-PER", "O"]}`` or ``{"text": "Ann", "label": [[0, 3, "PER"]]}``.

    A null tag is unlabelled.
    """
    for number, record in records:
        where, tokens = f"{path}, line {number}", next((record[key] for key in _WORD_KEYS if key in record), None)
        if isinstance(text := record.get("text"), str) and (not tokens or isinstance(tokens[0], dict)):
            words, tags = tagged_words(text, _spans(_list_at(record, tag_key, _SPAN_KEYS, where), text, where))
        else:
            words = [str(word) for word in _list_at(record, None, _WORD_KEYS, where)]
            tags = [checked_tag(tag, tag_names, where) for tag in _list_at(record, tag_key, _TAG_KEYS, where)]
        if len(words) != len(tags):
            raise DataError(f"{where}: {len(words)} words have {len(tags)} tags.")
        if words:
            yield number, words, tags


def checked_tag(tag: Any, names: list[str] | None, where: str) -> str | None:
    """Give a tag, or the name of its number."""
    if type(tag) is int:
        if names is None or not 0 <= tag < len(names):
            raise DataError(f"{where}: the tag {tag} is a number without a name. List the names in --data.tag_names.")
        tag = names[tag]
    if tag is not None and not (isinstance(tag, str) and TAG.fullmatch(tag)):
        raise DataError(f"{where}: {tag!r} is not a tag such as O, B-PER or I-PER.")
    return tag


def _list_at(record: dict[str, Any], given: str | None, usual: tuple[str, ...], where: str) -> list[Any]:
    keys = (given,) if given else usual
    found = [record[key] for key in keys if isinstance(record.get(key), list)]
    if not found or sum(map(bool, found)) > 1:
        raise DataError(f"{where}: expected one list under {some_of(keys)}, but the keys are {some_of(record)}.")
    return max(found, key=len)


def _spans(given: list[Any], text: str, where: str) -> list[Span]:
    spans = set()
    for own in given:
        span = own
        if isinstance(own, dict):
            span = [next((own[key] for key in keys if key in own), None) for keys in _SPAN_PARTS]
        if not isinstance(span, list) or [type(part) for part in span] != [int, int, str]:
            raise DataError(f"{where}: {own!r:.60} is not a span with a start, an end and a label.")
        start, end, kind = span
        covered = own.get("text", text[start:end]) if isinstance(own, dict) else text[start:end]
        if not (0 <= start < end <= len(text) and covered.strip() and covered == text[start:end]):
            raise DataError(f"{where}: the span {own!r:.80} does not fit the text, of {len(text)} characters.")
        spans.add((start, end, kind))
    for before, after in pairwise(sorted(spans)):
        if before[1] > after[0]:
            raise DataError(f"{where}: the spans {before} and {after} overlap, but a word has only one tag.")
    return sorted(spans)
