import json
import random
from pathlib import Path

import numpy as np
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from lightning_imbalance import ImbalanceError, TaggingDataModule
from lightning_imbalance.data.sentences import windows_over
from lightning_imbalance.data.words import spans_of, word_offsets
from tests import tiny

WORDS = [["Ann", "Lee", "Bob", "#", "\u3000", "#tag"], ["#", "New", "York", "City"]]
TAGS = [["B-PER", "I-PER", "B-PER", "O", "O", "O"], ["O", "B-LOC", "I-LOC", "I-LOC"]]
IOB1 = [["I-PER", "I-PER", "B-PER", "O", "O", "O"], ["O", "I-LOC", "I-LOC", "I-LOC"]]
BIOES = [["B-PER", "E-PER", "S-PER", "O", "O", "O"], ["O", "B-LOC", "M-LOC", "E-LOC"]]


def columns(line="{word} {tag}", tags=TAGS, between="\n\n", before=""):
    return between.join(
        before + "\n".join(line.format(word=w, tag=t, n=n + 1) for n, (w, t) in enumerate(zip(*sentence, strict=True)))
        for sentence in zip(WORDS, tags, strict=True)
    )


def read(text, name="a.conll", **options):
    Path(name).write_bytes(text.encode())
    rows = TaggingDataModule(name, **options).read_rows()
    return rows["words"].tolist(), rows["tags"].tolist()


FORMS = {
    "no final newline": columns(),
    "tabs, and a lone tab between sentences": columns("{word}\t{tag}", between="\n\t\n") + "\n",
    "CRLF and a byte-order mark": "\ufeff" + columns().replace("\n", "\r\n"),
    "aligned with spaces": columns("{word}    {tag} ", between="\n\n\n"),
    "IOB1": columns(tags=IOB1),
    "BMES": columns(tags=BIOES),
    "comments": columns(before="# id = 7\n# text\n"),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN B-NP {tag}").replace("B-NP O", "O O"),
    "CTAS": columns("{word} {tag} B_n"),
    "numbered words": columns("{n}\t{word}\t{tag}\tO"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_conll(form):
    assert read(FORMS[form]) == (WORDS, TAGS)


def test_two_columns_of_tags_are_asked_about():
    text = columns("{word} {tag} B-n").replace("O B-n", "O I-v")
    with pytest.raises(ImbalanceError, match=r"Several columns look like tags.*--data\.tag_column"):
        read(text)
    assert read(text, tag_column=1) == (WORDS, TAGS)


def test_json_lines():
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    records = [{"tokens": WORDS[0], "ner_tags": list(map(names.index, TAGS[0]))}, {"words": WORDS[1], "tags": IOB1[1]}]
    text = "\n".join(map(json.dumps, records))
    assert read(text, "a.jsonl", tag_names=names) == (WORDS, TAGS)
    with pytest.raises(ImbalanceError, match=r"line 1: the tag 1 is a number"):
        read(text, "a.jsonl")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", columns().replace("Lee I-PER", "Lee"), r"a\.conll, line 2: 1 column"),
        ("a.conll", columns().replace("York I-LOC", "York LOC"), r"a\.conll, line 10: 'LOC' is not a tag"),
        ("a.conll", columns("{word} B_n"), "No column holds tags"),
        ("a.conll", columns("{word} O"), "no spans"),
        ("a.conll", columns().replace("Bob B-PER", "Bob B-per"), "differ only in case"),
        ("a.conll", "\n\n", "holds no tagged words"),
        ("a.jsonl", '\n{"tokens": ["a", "b"], "tags": ["O"]}', r"a\.jsonl, line 2: 2 words have 1 tags"),
    ],
)
def test_a_malformed_line_is_reported(name, text, message):
    with pytest.raises(ImbalanceError, match=message):
        read(text, name)


def test_resplits_are_seeded_and_spread_the_rare_types():
    Path("data").mkdir()
    for seed, split in enumerate(["train", "dev", "test"]):
        tiny.write_conll(f"data/{split}.txt", tiny.sentences(60, seed))
    given, first, second = (TaggingDataModule("data", resplit=seed > 0, split_seed=seed) for seed in range(3))
    assert given.rows["split"].value_counts().tolist() == [60] * 3
    assert not first.rows["split"].equals(second.rows["split"])
    assert all(first.labels_in(rows) == {"LOC", "ORG", "PER"} for _, rows in first.rows.groupby("split"))


@pytest.mark.parametrize("seed", range(5))
def test_spans_agree_with_seqeval(seed):
    tags = random.Random(seed).choices(["O", *(f"{p}-{kind}" for p in "BIES" for kind in "AB")], k=200)
    assert spans_of(tags) == [(start, end + 1, kind) for kind, start, end in get_entities(tags)]


@pytest.mark.parametrize(
    ("text", "rule", "words"),
    [
        ("我爱iPhone15！ 👍🏽ok", "words", ["我", "爱", "iPhone15", "！", "👍🏽", "ok"]),
        ("我爱 i5", "characters", ["我", "爱", "i", "5"]),
        ("@ann  see https://a.b/c?d #now", "words", ["@ann", "see", "https://a.b/c?d", "#now"]),
        ("नमस्ते cafe\u0301.", "words", ["नमस्ते", "cafe\u0301", "."]),
    ],
)
def test_word_rules(text, rule, words):
    assert [text[start:end] for start, end in word_offsets(text, rule)] == words


@pytest.mark.parametrize("seed", range(20))
def test_windows_read_every_word_once(seed):
    rng = np.random.default_rng(seed)
    room = int(rng.integers(4, 30))
    bounds = np.cumsum([5, *rng.integers(1, room // 2 + 1, rng.integers(0, 200))])
    windows = list(windows_over(bounds, room))
    assert [word for _, _, own in windows for word in range(own.start, own.stop)] == list(range(len(bounds) - 1))
    assert all(
        bounds[end] - bounds[start] <= room and start <= own.start <= own.stop <= end for start, end, own in windows
    )
