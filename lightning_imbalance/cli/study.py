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


def claim(folder: Path, fingerprint: str) -> None:
    """Make ``folder`` that of a run with this fingerprint. One with another is moved aside, never deleted."""
    mark = folder / "fingerprint"
    if folder.exists() and not (mark.is_file() and mark.read_text() == fingerprint):
        names = (folder.with_name(f"{folder.name}.superseded-{number}") for number in count(1))
        folder.rename(next(name for name in names if not name.exists()))
    folder.mkdir(parents=True, exist_ok=True)
    mark.write_text(fingerprint)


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
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "error.txt").write_text(traceback.format_exc(), "utf-8")
                print(f"  failed: {error}", file=sys.stderr)
            outcomes.append(Outcome(job.name, job.replicate, SavedRun(folder), error))
    return outcomes
