"""Tiny models and data files, built on the spot."""

import csv
import multiprocessing.forkserver
import os
import random
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).parents[1]
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")
TOPICS = {"billing": ["invoice", "refund", "price"], "login": ["password", "locked"], "outage": ["down", "offline"]}
FILLER = ["the", "my", "is", "please", "help", "today", "again", "very", "we", "saw", "in"]
NAMES = {"PER": [["ann"], ["bob", "lee"], ["annes"]], "LOC": [["paris"], ["new", "york"]], "ORG": [["acme"]]}


def trainer(*callbacks, package=pl, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    quiet |= {"accelerator": "cpu" if "devices" in settings else ACCELERATOR, "devices": 1}
    saves = any(isinstance(callback, package.callbacks.ModelCheckpoint) for callback in callbacks)
    return package.Trainer(callbacks=list(callbacks), **{"enable_checkpointing": saves, **quiet, **settings})


def preload_for_workers():
    """Have loader workers fork from a process that has imported the tests' data sets, and so Lightning."""
    multiprocessing.set_forkserver_preload(
        ["tests.sampling.resuming", "lightning_imbalance.cli.compare", "sklearn.datasets"]
    )
    multiprocessing.forkserver.ensure_running()


def run_python(*args, **options):
    """Start a fresh interpreter that can import the tests."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=420)
    finally:
        process.kill()
    assert process.returncode == 0, output[-6000:]
    return output


def save_encoder(folder, model_type="bert", positions=64):
    import transformers

    words = [*FILLER, *(word for group in TOPICS.values() for word in group)]
    words += [word for names in NAMES.values() for name in names for word in name if word != "annes"]
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *words, "##es", ",", ".", "北", "京", "我", "在"]
    pieces += [prefix + digit for prefix in ("", "##") for digit in "0123456789"]
    transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"distilbert": {"hidden_dim": 64}, "t5": {"d_kv": 16, "d_ff": 64}}.get(model_type, {})
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(pieces), max_position_embeddings=positions, pad_token_id=1, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def tickets(counts=(70, 25, 12)):
    rng = random.Random(0)
    rows = [
        (" ".join([*rng.choices(FILLER, k=rng.randint(1, 7)), rng.choice(words), str(100 * size + index)]), topic)
        for (topic, words), size in zip(TOPICS.items(), counts, strict=True)
        for index in range(size)
    ]
    rng.shuffle(rows)
    return rows


def write_table(path, rows, header=("text", "label"), **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *rows] if header else rows)
    return Path(path)


def sentences(count=120, seed=0):
    rng = random.Random(seed)
    result = []
    for index in range(count):
        pairs = [(str(1000 * seed + index), "O")]
        for kind in rng.choices(list(NAMES), weights=[6, 3, 1], k=rng.randint(0, 2)):
            pairs += [(word, "O") for word in rng.choices(FILLER, k=rng.randint(1, 4))]
            pairs += [(word, f"{'I' if place else 'B'}-{kind}") for place, word in enumerate(rng.choice(NAMES[kind]))]
        result.append([*pairs, (rng.choice(FILLER), "O")])
    return result


def write_conll(path, tagged):
    Path(path).write_text("\n\n".join("\n".join(map(" ".join, pairs)) for pairs in tagged) + "\n", "utf-8")
    return Path(path)


def pictures(counts=(40, 16, 8), size=16, channels=3, seed=0):
    """Noise that is brighter for each next class."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    images = rng.integers(0, 80, (len(labels), size, size, channels)) + 80 * labels[:, None, None, None]
    return images.astype(np.uint8).squeeze(), labels[:, None].astype(np.uint8)


def write_npz(path, **options):
    arrays = {}
    for seed, (split, counts) in enumerate({"train": (40, 16, 8), "val": (5, 4, 4), "test": (9, 5, 3)}.items()):
        arrays[f"{split}_images"], arrays[f"{split}_labels"] = pictures(counts, seed=seed, **options)
    np.savez(path, **arrays)
    return Path(path)


def write_class_folders(root, counts=(20, 10, 6), seed=0):
    for index, (image, [label]) in enumerate(zip(*pictures(counts, seed=seed), strict=True)):
        folder = Path(root, ["cat", "dog", "owl"][label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return Path(root)
