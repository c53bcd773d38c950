"""Kills ``fit`` and ``compare`` at random moments, restarts them, and checks that each ends as an unbroken one does.

Usage: ``python -m benchmarks.kills [--kills 50] [--seed 0]``
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch

from lightning_imbalance.cli.main import main

TASK = "--config digits --trainer.accelerator cpu --trainer.precision 32 --trainer.max_epochs 4"
COMMANDS = {
    "fit uniform": f"fit {TASK} --config uniform --patience 2",
    "fit sabi": f"fit {TASK} --config sabi",
    "fit rebalance": f"fit {TASK} --config rebalance",
    "fit margin": f"fit {TASK} --config margin --trainer.max_epochs 2 --trainer.callbacks.step 0.1",
    "compare": f"compare {TASK} --trainer.max_epochs 2 --methods focal rebalance --seeds 1",
}


def _quietly(line, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    with Path("output.txt").open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        main(line.split())


def launch(line, folder, stop_after=None, stop_with=signal.SIGKILL):
    """Run a command as a user would restart it, and give its seconds and its exit status."""
    last = max(Path(folder).glob("runs/*/last.ckpt"), default=None)
    if last is not None:
        line = f"fit --config {last.with_name('config.yaml')} --ckpt_path {last}"
    process = multiprocessing.Process(target=_quietly, args=(line, folder))
    process.start()
    started = time.monotonic()
    process.join(stop_after)
    if process.is_alive():
        os.kill(process.pid, stop_with)
    process.join()
    return time.monotonic() - started, process.exitcode


def outcome(folder):
    """Give the scores and the best weights of each finished run."""
    runs = sorted(path for path in Path(folder).rglob("metrics.json"))
    scores = [{k: v for k, v in json.loads(path.read_text()).items() if "/" in k or k == "best_epoch"} for path in runs]
    weights = [torch.load(path.with_name("best.ckpt"), weights_only=True)["state_dict"] for path in runs]
    return scores, [{name: value.tolist() for name, value in own.items()} for own in weights]


def trials(name, kills, rng, root):
    """Yield, for each kill of one command, whether its restart gave the unbroken result."""
    line = COMMANDS[name]
    seconds, status = launch(line, unbroken := tempfile.mkdtemp(dir=root))
    assert status == 0, Path(unbroken, "output.txt").read_text()
    while kills:
        folder, stop_with = tempfile.mkdtemp(dir=root), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
        if launch(line, folder, rng.uniform(0.1, 1) * seconds, stop_with)[1] != 0:  # or it had ended already
            kills -= 1
            yield launch(line, folder)[1] == 0 and outcome(folder) == outcome(unbroken), folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", help="a folder in which to leave the runs")
    options = parser.parse_args()
    # Forking from a process that has done the imports makes every moment one of real work.
    preloaded = [
        "lightning_imbalance.cli.compare",
        "lightning_imbalance.modules.image",
        "sklearn.datasets",
        "torch._dynamo",
    ]
    multiprocessing.set_forkserver_preload(["__main__", *preloaded])
    rng, failures = random.Random(options.seed), 0
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as root:
        for name in COMMANDS:
            results = list(trials(name, -(-options.kills // len(COMMANDS)), rng, root))
            differing = [folder for is_same, folder in results if not is_same]
            failures += len(differing)
            print(
                f"{name}: {len(results) - len(differing)} of {len(results)} restarts ended as unbroken",
                *differing,
                flush=True,
            )
    raise SystemExit(bool(failures))
