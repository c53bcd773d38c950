"""The ``labels`` subcommand."""

import argparse
from pathlib import Path

from lightning_imbalance.labelling.inbox import take_in_files
from lightning_imbalance.labelling.outbox import export_labelled
from lightning_imbalance.labelling.project import Project
from lightning_imbalance.labelling.status import describe


def main(args: list[str]) -> None:
    """Look into a labelling folder. Answers since the last run count, but the ledger is left as it is."""
    parser = argparse.ArgumentParser("lightning-imbalance labels", description=main.__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    status = actions.add_parser("status", help="show the counts, what is pending, and the learning curve")
    export = actions.add_parser("export", help="write the labelled set as a folder that `fit` reads")
    for action in (status, export):
        action.add_argument("folder", nargs="?", default="labels", help="the labelling folder (default: labels)")
        action.add_argument("--encoding", default="utf-8", help="that of the spreadsheets")
    export.add_argument("--output", type=Path, required=True, help="the new folder")
    options = parser.parse_args(args)
    project = Project(options.folder, writes=False)
    for message in take_in_files(project, options.encoding):
        print(message)
    if options.action == "status":
        print(describe(project))
    else:
        counts = ", ".join(f"{count:,} {split}" for split, count in export_labelled(project, options.output).items())
        print(f"Wrote {counts}. Train on them with --data.path {options.output}")
