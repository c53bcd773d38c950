"""Run the benchmarks, and print each result as a row of a Markdown table."""

import argparse
import platform
from importlib import import_module

import torch

from benchmarks.timing import quieten
from lightning_imbalance.cli.hardware import has_native_bfloat16

SUITES = (
    "sampling",
    "overhead",
    "rebalance",
    "memory",
    "no_harm",
    "crf",
    "training",
    "time_to_score",
    "pool",
    "features",
    "reading",
    "rounds",
    "loops",
    "command",
    "profiles",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--googlenews", help="the file of Google News titles; by default it is downloaded")
    parser.add_argument("--banking", help="the folder of Banking77; by default it is downloaded")
    parser.add_argument("--ctas", help="the folder of the CTAS corpus; by default it is downloaded")
    options = parser.parse_args()
    quieten()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, {platform.machine()}, torch {torch.__version__}, native bfloat16: {has_native_bfloat16()}\n")
    print("| What | Against | Median (lowest to highest) | Ours | Theirs |\n| --- | --- | --- | --- | --- |")
    for suite in options.suites or SUITES:
        for row in import_module(f"benchmarks.{suite}").run(options):
            print(row, flush=True)
