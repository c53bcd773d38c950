"""Chooses the subcommand, and turns a user's mistake into one message. Heavy imports wait until they are needed."""

import argparse
import os
import sys

from lightning_imbalance.cli.memory import import_quickly, keep_freed_memory
from lightning_imbalance.errors import ImbalanceError

# Each subcommand's module, function and summary.
COMMANDS = {
    "fit": ("fit", "fit", "train, then test the best checkpoint, in a new run folder"),
    "compare": ("compare", "main", "run several methods on one task, and write a report"),
    "validate": ("evaluate", "validate", "score a checkpoint on the validation split"),
    "test": ("evaluate", "test", "score a checkpoint on the test split"),
    "predict": ("evaluate", "predict", "label a file with a checkpoint"),
    "export": ("evaluate", "export", "write a checkpoint as a folder that loads offline, without a Trainer"),
    "inspect": ("evaluate", "inspect", "measure an image model's cost, and draw its attention maps"),
    "labels": ("labels", "main", "show or export what people have labelled"),
    "recipes": ("recipes", "show", "list the bundled recipes, or print one"),
}


def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="lightning-imbalance",
        description="Train and use models on data whose classes are imbalanced.",
        epilog="example: lightning-imbalance fit --config text --config sabi --data.path tickets.csv",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, _, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, function, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    keep_freed_memory()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it is read on import
    try:
        getattr(import_quickly(f"lightning_imbalance.cli.{module}"), function)(argv[1:])
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.exit(141)
    except MemoryError:
        sys.exit("error: out of memory. Try less data, a smaller --data.batch_size, or a machine with more.")
    except (ImbalanceError, OSError, argparse.ArgumentError) as error:
        # An error from a loader's worker comes wrapped in that worker's traceback.
        sys.exit(f"error: {str(error).rpartition(f'{type(error).__name__}: ')[2].strip()}")
