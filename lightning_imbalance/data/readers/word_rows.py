"""Tagged sentences in a table with one word in each row."""

from collections.abc import Iterator

from lightning_imbalance.data.readers.conll import Sentence
from lightning_imbalance.data.readers.tagged_json import checked_tag
from lightning_imbalance.data.tables import Table, is_blank, name_key
from lightning_imbalance.errors import DataError, some_of

WORD_NAMES = ("word", "words", "token", "tokens")
TAG_NAMES = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags")


def read_word_rows(table: Table, tag_column: str | None, tag_names: list[str] | None) -> Iterator[Sentence]:
    """A sentence starts after an empty row, or where a column such as ``sentence_id`` takes a new value."""
    words, tags = _column(table, WORD_NAMES), _column(table, (tag_column,) if tag_column else TAG_NAMES)
    marks = [name for name in table.cells if name_key(name).startswith(("sent", "doc"))]
    starts = table.cells.index.to_series().diff() > 1
    for mark in marks:
        values = table.text(mark).mask(is_blank(table.text(mark))).ffill().fillna("")
        starts |= (values != values.shift(fill_value="")).astype(bool)
    if not (marks or starts.any()):
        raise DataError(f"{table.source} does not say where its sentences end. Add a column 'sentence'.")
    table.say_what_is_read({"words": [words], "tags": [tags], "sentences": marks})
    for _, own in table.cells.assign(**{name: table.text(name) for name in (words, tags)}).groupby(starts.cumsum()):
        found = [
            checked_tag(int(tag) if tag.isdigit() else tag.strip(), tag_names, f"{table.source}, line {line}")
            for line, tag in own[tags].items()
        ]
        yield own.index[0], own[words].tolist(), found


def _column(table: Table, names: tuple[str, ...]) -> str:
    if len(found := [column for name in names if (column := table.find(name))]) != 1:
        raise DataError(
            f"{table.source} needs one of the columns {some_of(names)}, but has {some_of(table.cells.columns, 20)}. "
            "--data.tag_column names that of the tags."
        )
    return found[0]
