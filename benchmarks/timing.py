"""Times two things in turns, so that whatever else the machine does hits both alike."""

import logging
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from statistics import median

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def quieten():
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work, calls=1):
    """Turn ``work`` into a function that gives the seconds of one call."""

    def measure():
        start = now()
        for _ in range(calls):
            work()
        return (now() - start) / calls

    return measure


def compare(what, against, ours, theirs, turns=7, show="speed-up", warm_up=True):
    """Give a table row. ``ours`` and ``theirs`` each run once and return their seconds."""
    pairs = []
    for turn in range(turns + warm_up):
        pairs.append((ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1])
    pairs = pairs[warm_up:]
    ratio, style = {
        "speed-up": (lambda a, b: b / a, "{:.2f}x"),
        "time": (lambda a, b: a / b, "{:.2f}x"),
        "added": (lambda a, b: a / b - 1, "{:+.1%}"),
    }[show]
    ratios = [ratio(*pair) for pair in pairs]
    middle, low, high = (style.format(pick(ratios)) for pick in (median, min, max))
    words = {"speed-up": "as fast", "time": "the time", "added": "time"}[show]
    seconds = " | ".join(_duration(median(side)) for side in zip(*pairs, strict=True))
    return f"| {what} | {against} | {middle} {words} ({low} to {high}) | {seconds} |"


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


@contextmanager
def in_own_process(make, *args):
    """Build a contender in a fresh process, where its process-wide settings cannot help or hinder the other."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _build, (make, args)) as process:
        yield lambda: process.submit(_measure).result()


_contender = None


def _build(make, args):
    global _contender
    quieten()
    _contender = make(*args)


def _measure():
    return _contender()
