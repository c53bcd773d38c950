"""Where the time goes, in the cases that miss their targets."""

import cProfile
import pstats
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.overhead import TinyMLP, tiny_loader
from benchmarks.sampling import SIZE, Update
from benchmarks.timing import in_own_process
from benchmarks.training import our_recipe
from lightning_imbalance import SABI

GROUPS = {
    "matrix products and convolutions": ("mm", "addmm", "bmm", "mkldnn_convolution", "convolution_backward"),
    "dropout's random numbers": ("bernoulli_",),
    "the optimiser": ("_fused_adamw_",),
    "random access to memory": ("index_select", "index", "_index_put_impl_", "scatter_reduce_", "randperm"),
}


def shares(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    times = {event.key.removeprefix("aten::"): event.self_cpu_time_total for event in profile.key_averages()}
    found = {name: sum(times.get(op, 0) for op in ops) / sum(times.values()) for name, ops in GROUPS.items()}
    return ", ".join(f"{name} {share:.0%}" for name, share in found.items() if share >= 0.01)


def training_profile(name, path):
    (epoch := our_recipe(name, path))()
    return lambda: shares(epoch)


def hook_profile():
    """Share out what SABI adds to the tiny MLP's steps."""
    with cProfile.Profile() as profile:
        workloads.epoch_timer(TinyMLP(), tiny_loader(), SABI(warmup_epochs=1), precision="32-true")()
    seconds = {(Path(file).name, name): times[3] for (file, _, name), times in pstats.Stats(profile).stats.items()}
    parts = {
        "seeding": seconds["seeding.py", "seed_globals"] + seconds["seeding.py", "derive_seed"],
        "recording": seconds["step_recorder.py", "before_step"] + seconds["step_recorder.py", "after_step"],
        "closing the epoch": seconds["coordinator.py", "_close_epoch"],
    }
    return ", ".join(f"{name} {part / seconds['fit_loop.py', 'advance']:.1%}" for name, part in parts.items())


def run(options):
    yield f"| Profile of the tiny MLP's epoch with SABI | | {hook_profile()} | | |"
    for name, path in (("googlenews-t", options.googlenews), ("ctas", options.ctas), ("image", None)):
        with in_own_process(training_profile, name, path) as profile:
            yield f"| Profile of training, {name} | | {profile()} | | |"
    for size in (SIZE, 10 * SIZE):
        (update := Update(size, 1000)).seconds()
        update.record_an_epoch()
        yield f"| Profile of the update, {size:,} examples | | {shares(update.close_it)} | | |"
