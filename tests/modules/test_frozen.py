"""A frozen backbone: each input is encoded once, and only the head trains."""

import multiprocessing
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.nn.feature_cache import FeatureCache
from tests import tiny
from tests.cli.test_commands import only_run
from tests.cli.test_recipes import parse


@pytest.fixture
def encoded(monkeypatch):
    """Gives the number of inputs that have gone through an encoder since it was last asked."""
    sizes = []
    for kind in (li.TextClassifier, li.ImageClassifier):

        def counting(self, batch, encode=kind.encode):
            features = encode(self, batch)
            sizes.append(len(features) * (self._trainer is not None))  # not the blank batch that a new model tries
            return features

        monkeypatch.setattr(kind, "encode", counting)
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


def test_a_comparison_encodes_once_for_all_methods_and_seeds(command, tasks, encoded):
    command(
        f"compare --config text --config frozen {tasks['text']} --methods sabi rebalance margin ldam-drw --seeds 1 2"
    )
    assert encoded() == len(tiny.tickets())


@pytest.mark.parametrize("task", ["text", "image"])
def test_predict_gives_what_test_measured_from_cached_features(command, tasks, task):
    command(f"fit --config {task} --config frozen --config rebalance {tasks[task]} --trainer.precision bf16-mixed")
    command(f"export --ckpt_path {only_run()}/best.ckpt --output model")
    command(f"predict --ckpt_path model {' '.join(tasks[task].split()[:2])} --output all.csv")
    tested = pd.read_csv(only_run() / "test_predictions.csv", index_col=0)
    predicted = pd.read_csv("all.csv", index_col=0).loc[tested.index]
    assert predicted["confidence"].tolist() == pytest.approx(tested["confidence"].tolist(), abs=1e-4)


def test_only_the_head_trains_and_other_weights_or_preprocessing_are_encoded_anew(encoded):
    images, labels = map(torch.tensor, tiny.pictures())
    data = DataLoader(TensorDataset(images.permute(0, 3, 1, 2), labels), 16, shuffle=True)

    def fit(seed=0, **options):
        torch.manual_seed(seed)
        settings = {"image_size": 16, "tuning": "frozen", "head_learning_rate": 0.03, **options}
        model = li.ImageClassifier(list("abc"), "small", **settings)
        before = {name: value.clone() for name, value in model.state_dict().items()}
        tiny.trainer(li.WeightedSampling(0), max_epochs=10).fit(model, data, data)
        changed = {
            name.split(".")[0] for name, value in model.state_dict().items() if not torch.equal(value, before[name])
        }
        assert "head" in changed and "encoder" not in changed and model.scores["val"].overall["accuracy"] > 0.9
        return encoded()

    assert [fit(), fit(), fit(seed=1), fit(image_size=12), fit(mean=[0.4] * 3)] == [64, 0, 64, 64, 64]


def test_flags_win_over_the_recipes_defaults():
    config = parse("--config image --model.image_size 32 --config frozen")
    assert (config["model.init_args.image_size"], config["trainer.max_epochs"]) == (32, 8)
    assert config["model.init_args.backbone"].startswith("vit")
    assert parse("--config digits --config frozen")["model.init_args.backbone"] == "small"


def test_attention_is_refused():
    with pytest.raises(li.ImbalanceError, match="frozen backbone"):
        li.ImageClassifier(list("ab"), "small", image_size=8, attention="fsa", tuning="frozen")


def look_up(numbers, gigabytes=1.0):
    cache = FeatureCache(Path("features.sqlite"), b"model", gigabytes)
    for batch in torch.tensor(numbers).split(50):
        features = cache.features(
            [str(int(n)).encode() for n in batch], lambda at, own=batch: own[at, None].expand(-1, 256)
        )
        assert torch.equal(features[:, 7], batch.float())


def test_two_processes_share_the_cache():
    processes = [multiprocessing.Process(target=look_up, args=(range(2000)[::step],)) for step in (1, -1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    with closing(sqlite3.connect("features.sqlite")) as database:
        assert database.execute("SELECT COUNT(*) FROM features").fetchone() == (2000,)
    assert [process.exitcode for process in processes] == [0, 0]


def test_the_cache_keeps_to_its_limit_and_a_damaged_one_is_named():
    look_up([*range(4000), *range(100)], gigabytes=2**-10)
    assert Path("features.sqlite").stat().st_size < 1.2 * 2**20
    Path("features.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(li.ImbalanceError, match=r"features\.sqlite.*safe to delete"):
        look_up([1])
