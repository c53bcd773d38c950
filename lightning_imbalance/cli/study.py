"""Works through a comparison's runs, skipping those that are done and carrying on past those that fail."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from lightning_imbalance.atomic import write_whole
from lightning_imbalance.cli.run_folder import RunFolder
from lightning_imbalance.errors import ConfigurationError, ImbalanceError
from lightning_imbalance.reports.results import Outcome
from lightning_imbalance.reports.saved_run import SavedRun


@dataclass(frozen=True)
class Job:
    """One method on one replicate. A method may be several recipes, joined by "+"."""

    method: str
    seed: int
    fold: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        """The method's name, without the folders and suffixes of any files in it."""
        return "+".join(Path(part).stem for part in self.method.split("+"))

    @property
    def replicate(self) -> str:
        """What pairs this run with the other methods'."""
        return f"seed-{self.seed}" if self.fold is None else f"fold-{self.fold[0]}-seed-{self.seed}"


def plan_jobs(methods: list[str], seeds: list[int], folds: int | None) -> list[Job]:
    """List the jobs replicate by replicate, so that a comparison cut short is still a fair one."""
    parts = [None] if folds is None else [(number, folds) for number in range(folds)]
    jobs = [Job(method, seed, fold) for seed in seeds for fold in parts for method in methods]
    if not jobs or len({(job.name, job.replicate) for job in jobs}) < len(jobs):
        raise ConfigurationError("Give at least one method and one seed, and each only once.")
    return jobs


def claim(run: RunFolder, fingerprint: str) -> None:
    """Give a folder to the run with this fingerprint. Another run, or a damaged one, is moved aside."""
    folder, mark = run.path, run.path / "fingerprint"
    is_stale = folder.exists() and not (mark.is_file() and mark.read_bytes() == fingerprint.encode())
    if is_stale or run.is_damaged:
        why = "superseded" if is_stale else "damaged"
        names = (folder.with_name(f"{folder.name}.{why}-{number}") for number in count(1))
        print(
            f"  the earlier run is {why}: kept as {folder.rename(next(n for n in names if not n.exists()))}",
            file=sys.stderr,
        )
    write_whole(mark, fingerprint)


def run_jobs(jobs: list[Job], out: Path, run: Callable[[Job, Path], bool]) -> list[Outcome]:
    """Call ``run`` with each job and its folder. It tells whether it had to train."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise ConfigurationError(f"Another comparison is writing to {out}.") from None
    outcomes = []
    durations: list[float] = []
    with lock:
        for number, job in enumerate(jobs):
            left = (
                f", about {tqdm.format_interval(sum(durations) / len(durations) * (len(jobs) - number))} left"
                if durations
                else ""
            )
            print(f"Run {number + 1} of {len(jobs)}: {job.name}, {job.replicate}{left}", file=sys.stderr, flush=True)
            folder, started, error = out / "runs" / job.name / job.replicate, time.monotonic(), None
            try:
                if run(job, folder):
                    durations.append(time.monotonic() - started)
            except Exception as failure:  # whatever went wrong, the other runs are still worth having
                error = str(failure) if isinstance(failure, ImbalanceError) else repr(failure)
                write_whole(folder / "error.txt", traceback.format_exc())
                print(f"  failed: {error}", file=sys.stderr)
            outcomes.append(Outcome(job.name, job.replicate, SavedRun(folder), error))
    return outcomes
