"""Finds a classifier's last layer, reads the features that reach it, and sets its weights."""

import math

import torch
from torch import Tensor, nn

from lightning_imbalance.bridge.class_weights import learnt_prior
from lightning_imbalance.bridge.scoring import score_examples
from lightning_imbalance.bridge.seeding import derive_seed, seeded_generator
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.functional.ragged import starts_of
from lightning_imbalance.nn.modes import evaluating
from lightning_imbalance.protocols import TunesItsDecision

_SAMPLE, _FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS = 4096, 4, 256
_MOST_FEATURES = 8192  # their covariance takes 256 MB


class UnusableHeadError(Exception):
    """Says why a head has to stay as it is."""


class LinearHead:
    """The trainable ``nn.Linear`` that gives the logits of the module in training."""

    def __init__(self, run: Coordinator) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._is_ours = isinstance(self._module, TunesItsDecision)
        found = None if run.origin is None else run.origin.head
        self.name = "head" if self._is_ours else found
        layer = None if self.name is None else self._module.get_submodule(self.name)
        if type(layer) is not nn.Linear or layer.bias is None or not layer.weight.requires_grad:
            raise UnusableHeadError("it is not a trainable nn.Linear with a bias")
        if layer.in_features > _MOST_FEATURES:
            raise UnusableHeadError(f"it has more than {_MOST_FEATURES:,} inputs")
        self.layer = layer

    def weights(self) -> dict[str, Tensor]:
        """Copy the layer's state to the CPU."""
        return {name: value.to("cpu", copy=True) for name, value in self.layer.state_dict().items()}

    def read_sample(self, batch_statistics: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Give the features, logits and labels of a sample of each class. Every rank scores the whole of it."""
        try:
            features, logits, labels = self._pass_over_sample(batch_statistics)
        except Exception as error:  # a stranger's validation_step need not accept training rows
            if self._is_ours:
                raise
            raise UnusableHeadError(f"training rows could not be scored: {error!r}") from error
        if not self._run.trainer.strategy.reduce_boolean_decision(bool(features.isfinite().all())):
            raise UnusableHeadError("its features are not finite")
        return features, logits, labels

    @torch.no_grad()
    def move_to(self, weight: Tensor, bias: Tensor, share: float = 1.0) -> None:
        """Move a share of the way to rank 0's head for classes of equal size, under the prior that training teaches."""
        weight, bias = self._run.trainer.strategy.broadcast((weight, bias))
        shares = learnt_prior(self._module, self._run.plan, len(bias))
        bias = bias + log_prior(shares.where(shares > 0, shares[shares > 0].min() / 2))
        if self.layer.out_features == 1:
            weight, bias = weight.diff(dim=0), bias.diff()
        self.layer.weight.lerp_(weight.to(self.layer.weight), share)
        self.layer.bias.lerp_(bias.to(self.layer.bias), share)

    def _pass_over_sample(self, batch_statistics: bool) -> tuple[Tensor, Tensor, Tensor]:
        run, plan, module = self._run, self._run.plan, self._module
        sample = _sample(plan.examples.labels, seeded_generator(plan.seed, "head"))
        # Batches of even size, because batch normalisation cannot take a last one of a single row.
        parts = sample.tensor_split(math.ceil(len(sample) / plan.sharding.batch_size))
        batches = [plan.examples.select(part) for part in parts]
        seeds = [derive_seed(plan.seed, "head", index) for index in range(len(batches))]
        norms = [layer for layer in module.modules() if layer.training and hasattr(layer, "track_running_stats")]
        inputs: list[Tensor] = []
        rows = []
        with evaluating(module), self.layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            for layer in norms:
                layer.train(batch_statistics)
            scored = score_examples(run.trainer, run.loader, batches, seeds, run.origin)
            for batch, (scores, held) in zip(batches, scored, strict=True):
                labels = batch.labels if held is None else held.cpu()
                rows.append((inputs[-1].flatten(1).float().cpu(), scores.logits.float().cpu(), labels))
                inputs.clear()
        features, logits, labels = map(torch.cat, zip(*rows, strict=True))
        return features, logits, labels


def _sample(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Pick the same number of examples from each class that has enough, in a random order."""
    sizes = torch.bincount(labels)
    most = min(max(_SAMPLE // len(sizes), _FEWEST_OF_A_CLASS), _MOST_OF_A_CLASS)
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    sample = by_class[torch.arange(len(labels)) - starts_of(sizes)[labels[by_class]] < most]
    return sample[torch.randperm(len(sample), generator=generator)]
