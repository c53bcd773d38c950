import gc
import logging
import os
import socket

# Set before anything reads them. Tests download nothing, and two test processes share two cores.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_imbalance.cli.main import main
from tests import tiny

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    tiny.preload_for_workers()


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Keep the garbage collector from going through all that has been imported, again and again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extensions report what is frozen as leaked


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test in its own folder, seeded, and undo what Lightning writes into the environment."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(before)
    # Lightning leaves these classes patched when a DataModule raises, as ours do in tests of bad data.
    for kind in (DataLoader, BatchSampler):
        for name in [name for name in vars(kind) if name.startswith("__old__")]:
            setattr(kind, name.removeprefix("__old"), getattr(kind, name))
            delattr(kind, name)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def said():
    """Gives everything that has been reported to the user so far."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")]
    for logger in loggers:
        logger.addHandler(handler)
    yield lambda: "\n".join(messages)
    for logger in loggers:
        logger.removeHandler(handler)


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives what it printed."""

    def run(line):
        capsys.readouterr()
        main(line.split())
        return capsys.readouterr().out

    return run


@pytest.fixture
def tasks(encoder):
    """The flags that put each kind of task on tiny data and a tiny model."""
    quick = f"--trainer.max_epochs 2 --trainer.accelerator {tiny.ACCELERATOR} --trainer.precision 32"
    quick += " --data.batch_size 8"
    text = f"--model.encoder {encoder} --model.layers 1 --model.learning_rate 5e-3 {quick}"
    return {
        "text": f"--data.path {tiny.write_table('text.csv', tiny.tickets())} {text}",
        "tagging": f"--data.path {tiny.write_conll('tagged.conll', tiny.sentences())} {text}",
        "image": f"--data.path {tiny.write_class_folders('pets')} --model.backbone small --model.image_size 16 {quick}",
    }
