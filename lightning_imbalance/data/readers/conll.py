"""Reads tagged sentences from CoNLL-style columns."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.limits import split_lines
from lightning_imbalance.errors import DataError, some_of

TAG = re.compile(r"O|[BIESMLU](-.+)?")
Sentence = tuple[int, list[str], list[str | None]]
"""The line on which a sentence starts, its words and their tags."""

_CONLL_U = re.compile(r"^1\t.*\n(?:\d+[-.]\d+\t.*\n)?2\t[^\t\n]*\t", re.MULTILINE)
_BRACKETED = re.compile(r"^\S+\s+\d+\s+0\s+\S+\s+\S+\s+\(TOP", re.MULTILINE)  # OntoNotes, as in CoNLL-2012
_MOSTLY = 0.75  # the share of lines that shows what a column is, so that a faulty line is reported as such


def read_conll(text: str, path: Path, tag_column: int | None) -> Iterator[Sentence]:
    """Read one word a line, with blank lines between sentences. Columns are parted by tabs or by spaces."""
    lines = dict(enumerate(map(_cells, split_lines(text, path)), 1))
    if _CONLL_U.search(text):  # a range of words, or one that is only implied, has a line of its own
        lines = {
            n: _with_named_tag(own) for n, own in lines.items() if not (own and re.fullmatch(r"\d+[-.]\d+", own[0]))
        }
    elif _BRACKETED.search(text):
        lines = dict(zip(lines, _without_brackets(lines.values()), strict=True))
    body = [cells for cells in lines.values() if cells and not cells[0].startswith(("#", "-DOCSTART-"))]
    if not body:
        raise DataError(f"{path} holds no tagged words.")
    width = Counter(map(len, body)).most_common(1)[0][0]
    columns = list(zip(*(cells for cells in body if len(cells) == width), strict=True))
    word_column = int(width > 2 and all(cell.isdigit() for cell in columns[0]))  # the first may number the words
    if width == 2 and all(map(TAG.fullmatch, columns[0])) and not all(map(TAG.fullmatch, columns[1])):
        word_column, tag_column = 1, 0
    tag_column = _find_tags(columns, word_column, path) if tag_column is None else tag_column
    if not -width <= tag_column < width:
        raise DataError(f"{path} has {width} columns, counted from 0, so there is no column {tag_column}.")
    rank_zero_info(f"{path}: reads column {word_column} as the words, and {tag_column} as the tags, of {width}.")
    known = {cell for cell in set(columns[tag_column]) if TAG.fullmatch(cell)}
    start = 0
    words: list[str] = []
    tags: list[str | None] = []
    for number, cells in [*lines.items(), (0, [])]:
        if not cells or cells[0] == "-DOCSTART-":
            if words:
                yield start, words, tags
            words, tags = [], []
        elif len(cells) == width and (cells[tag_column] in known or TAG.fullmatch(cells[tag_column])):
            start = start if words else number
            words.append(cells[word_column])
            tags.append(cells[tag_column])
        elif words or not cells[0].startswith("#"):  # a comment stands between sentences
            problem = (
                f"{cells[tag_column]!r} is not a tag such as O, B-PER or I-PER"
                if len(cells) == width
                else f"{len(cells)} column(s) where {width} were expected"
            )
            raise DataError(f"{path}, line {number}: {problem}.")


def _cells(line: str) -> list[str]:
    """Split at ASCII space only: a full-width space is a word, and so is a plain one that opens the line."""
    if "\t" in line:
        cells = [cell.strip(" ") for cell in line.rstrip("\t ").split("\t")]
        return [cells[0] or " ", *filter(None, cells[1:])] if any(cells) else []
    cells = [cell for cell in line.split(" ") if cell]
    return [" ", *cells] if line.startswith("  ") and cells and TAG.fullmatch(cells[0]) else cells


def _with_named_tag(cells: list[str]) -> list[str]:
    """CoNLL-U has ten columns, and a tag stands in the last, as in ``SpaceAfter=No|NER=B-PER``."""
    if len(cells) != 10:
        return cells
    named = re.search(r"(?i)(?:^|\|)(?:ner?|name)=([^|]+)", cells[9])
    return [*cells[:9], named[1] if named else cells[9] if TAG.fullmatch(cells[9]) else "O"]


def _without_brackets(lines: Iterable[list[str]]) -> Iterator[list[str]]:
    """Give each word with its tag, from entities written as ``(PERSON*``, ``*`` and ``*)``."""
    kind = ""
    for cells in lines:
        if len(cells) < 11:
            yield cells
            continue
        opened = cells[10].strip("()*")
        yield [cells[3], f"B-{opened}" if opened else f"I-{kind}" if kind else "O"]
        kind = "" if cells[10].endswith(")") else opened or kind


def _find_tags(columns: list[tuple[str, ...]], word_column: int, path: Path) -> int:
    found = {}
    for index in range(word_column + 1, len(columns)):
        counts = Counter(columns[index])
        if sum(count for cell, count in counts.items() if TAG.fullmatch(cell)) >= _MOSTLY * counts.total():
            found[index] = counts
    # A column of nothing but O is a placeholder, and one with noun and verb phrases is CoNLL-2003's chunking.
    likely = [index for index, tags in found.items() if len(tags) > 1 and not {"B-NP", "I-NP"} & tags.keys()]
    if len(choices := likely or list(found)) == 1:
        return choices[0]
    shown = "; ".join(f"{index}: {some_of(dict.fromkeys(column), 4)}" for index, column in enumerate(columns))
    problem = "Several columns look like tags" if found else "No column holds tags such as O, B-PER and I-PER"
    raise DataError(f"{path}: {problem}. Name the right one with --data.tag_column. The columns hold {shown}.")
