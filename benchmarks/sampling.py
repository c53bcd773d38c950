"""The draw and the update of an epoch, at a million examples."""

from types import SimpleNamespace

import torch
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, WeightedRandomSampler
from torchsampler import ImbalancedDatasetSampler

from benchmarks.timing import compare, in_own_process, now, timed
from benchmarks.workloads import long_tailed_labels
from lightning_imbalance import PredictionHistory
from lightning_imbalance.cli.memory import keep_freed_memory
from lightning_imbalance.core.plan import SamplingPlan, Sharding
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.functional.sampling import class_prior_probabilities, gini, sabi_probabilities
from lightning_imbalance.integration.loader import PlannedLoader
from lightning_imbalance.integration.predictions import EpochPredictions

SIZE, BATCH, WINDOW = 1_000_000, 256, 10


def plan_for(size, classes):
    return SamplingPlan(Targets(torch.arange(size), long_tailed_labels(size, classes)), Sharding(BATCH), 1.0, seed=0)


class Update:
    """All that SABI does between an epoch's last batch and the next epoch's order, with a full history.

    Each example's prediction is wrong three times in ten.
    """

    def __init__(self, size, classes):
        self.plan, self.history, self.classes = plan_for(size, classes), PredictionHistory(WINDOW), classes
        self.history.predictions = torch.stack(
            [self._guesses(self.plan.examples.labels).short() for _ in range(WINDOW)]
        )

    def record_an_epoch(self):
        plan = self.plan
        self.recorded = EpochPredictions(plan.examples, plan.order, plan.sharding, track_confidence=False)
        self.recorded.num_classes, labels = self.classes, plan.examples.labels[plan.order]
        self.recorded._on_device = {"predicted": self._guesses(labels).int(), "labels": labels}

    def close_it(self):
        plan = self.plan
        self.recorded.gather(SimpleNamespace(world_size=1))
        self.history.add(self.recorded, WINDOW)
        uncertainty = self.history.uncertainty(SimpleNamespace(plan=plan))
        plan.draws_per_class(plan.num_batches)
        share = gini(plan.examples.class_counts)
        plan.begin_epoch(
            plan.epoch + 1, sabi_probabilities(uncertainty, plan.examples.prior_probabilities(), 30.0, share)
        )
        return plan.order

    def seconds(self):
        self.record_an_epoch()
        start = now()
        self.close_it()
        return now() - start

    def peak_bytes(self):
        """The most that the update's tensors hold at once, beyond what was there before."""
        self.record_an_epoch()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            self.close_it()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return int(torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())

    def _guesses(self, labels):
        return labels.where(torch.rand(len(labels)) > 0.3, torch.randint(self.classes, labels.shape))


def update_timer(size, as_command):
    if as_command:
        keep_freed_memory()
    return Update(size, 1000).seconds


def run(options):
    plan = plan_for(SIZE, 1000)
    dataset, weights = (
        TensorDataset(plan.examples.rows, plan.examples.labels),
        class_prior_probabilities(plan.examples.labels),
    )
    batches = PlannedLoader(DataLoader(dataset, BATCH), plan, lambda: 0)._remaining_batches

    def draw():
        plan.begin_epoch(plan.epoch + 1, weights)
        for _ in batches():
            pass

    def batches_from(sampler):
        return timed(lambda: sum(1 for _ in BatchSampler(sampler, BATCH, drop_last=False)))

    weighted = batches_from(WeightedRandomSampler(weights, SIZE))
    torchsampler = batches_from(ImbalancedDatasetSampler(dataset, labels=plan.examples.labels.tolist()))
    what = "Drawing an epoch of 1M examples, as batches of rows"
    yield compare(what, "`WeightedRandomSampler`", timed(draw), weighted)
    yield compare(what, "torchsampler", timed(draw), torchsampler, turns=3)
    update = Update(SIZE, 1000)
    yield compare(
        "SABI's epoch update, 1M examples, 1,000 classes", "one `WeightedRandomSampler` draw", update.seconds, weighted
    )
    for allocator, as_command in (("default allocator", False), ("the command's allocator", True)):
        with (
            in_own_process(update_timer, 10 * SIZE, as_command) as large,
            in_own_process(update_timer, SIZE, as_command) as small,
        ):
            yield compare(f"The same update on 10M examples, {allocator}", "on 1M", large, small, 3, "time")
    update = Update(SIZE, 30_000)
    peak, kept = update.peak_bytes() / SIZE, update.history.predictions.untyped_storage().nbytes() / SIZE
    yield f"| Bytes an example at q = 10, 30,000 classes | | history {kept:.0f}, the update's peak {peak:.0f} | | |"
