import pytest

from lightning_imbalance.cli.main import main
from tests import tiny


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
    quick = "--trainer.max_epochs 2 --trainer.accelerator cpu --trainer.precision 32 --data.batch_size 8"
    text = f"--model.encoder {encoder} --model.layers 1 --model.learning_rate 5e-3 {quick}"
    return {
        "text": f"--data.path {tiny.write_table('text.csv', tiny.tickets())} {text}",
        "tagging": f"--data.path {tiny.write_conll('tagged.conll', tiny.sentences())} {text}",
        "image": f"--data.path {tiny.write_class_folders('pets')} --model.backbone small --model.image_size 16 {quick}",
    }
