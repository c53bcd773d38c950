"""Chooses Rebalance's decision on validation data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lightning_imbalance.callbacks.rebalance.features import TrainingFeatures
from lightning_imbalance.callbacks.rebalance.head import (
    Head,
    UnusableHeadError,
    class_means,
    move_towards,
    validation_table,
)
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.decision import DecisionRule
from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.core.statistics import padded_counts
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.functional.offsets import Objective
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.scoring import trial

_TEACHING_RATE = 0.5  # the weights follow an epoch late, so whole steps would overshoot


@dataclass
class Tuner:
    """Finds the offset and the blend for one fit's module. An offset is in the units of the head's output."""

    run: Run
    objective: Objective | None
    blend: float
    features: TrainingFeatures
    _why_no_blend: str = ""

    @property
    def teaches(self) -> bool:
        """Whether there is nowhere to fold an offset, so that training has to teach it to the weights."""
        return bool(self.objective) and self.run.adapter.rule is None and not self.run.adapter.biases

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Keep a module that has a rule of its own from setting the offset."""
        rule = self.run.adapter.decision_rule(self.run.module)
        rule.objective = self.objective
        try:
            yield
        finally:
            rule.objective = None

    def expected_offset(self) -> Tensor:
        """Give the offset that serves until there is validation data."""
        rule, counts = self._rule()
        rule.expect(counts)
        return self._columns(rule.offset)

    def tune(self, present: Tensor | None, averages: bool) -> tuple[Tensor | None, Head | None, float] | None:
        """Give the best offset, the class means if blending with them helps, and their score on held-out rows.

        With ``averages``, the weights in use are not those that gave training's features.
        """
        rule, counts = self._rule()
        kept = rule.offset.clone()
        rule.offset.zero_()
        means, table = self._passes(averages)
        rule.offset.copy_(kept)
        if table is None:
            return None
        if self.teaches and present is not None:
            score = rule.score(rule.plain_decisions(table.logits), table.labels)
            rule.tune(table._replace(logits=table.logits - self.run.adapter.scale * two_columns(present[None])), counts)
            return self._agreed((present.lerp(self._columns(rule.offset), _TEACHING_RATE), None, score))
        options = []
        for blended in (None, means)[: 1 + (means is not None)]:
            if blended is not None:
                move_towards(self.run, table, blended, self.blend)
            score = (
                rule.tune(table, counts)
                if self.objective
                else rule.score(rule.plain_decisions(table.logits), table.labels)
            )
            options.append((rule.offset.to("cpu", copy=True), blended, score))
        offset, means, score = self._agreed(max(options, key=lambda option: option[2]))  # a tie goes to the first
        rule.offset.copy_(offset)
        return self._columns(offset) if self.objective else None, means, score

    def changes(self, offset: Tensor | None, means: Head | None) -> dict[str, Callable[[Tensor], Tensor]]:
        """Say what becomes of each parameter that is to hold the decision."""
        adapter = self.run.adapter
        offsets = {} if offset is None else dict.fromkeys(adapter.biases, offset)
        targets = {f"{adapter.heads[0]}.{name}": values for name, values in (means or {}).items()}
        return {name: partial(self._changed, targets.get(name), offsets.get(name, 0)) for name in offsets | targets}

    def outcome(self, offset: Tensor | None, means: Head | None, is_tuned: bool) -> str:
        """Say in a sentence what the weights hold in the end."""
        if not is_tuned:
            what = f"the offsets that theory expects for {self.objective}" if self.objective else "no blend"
            return f"there was no validation data, so the weights hold {what}."
        kept = {"offsets": offset is not None and bool(offset.any()), "the blend": means is not None}
        tried = [name for name, is_on in zip(kept, (self.objective, self.blend), strict=True) if is_on]
        why = {"offsets": "", "the blend": self._why_no_blend}
        said = [
            f"with {name}" if kept[name] else f"without {name} ({why[name] or 'no gain on validation data'})"
            for name in tried
        ]
        return f"the final weights are {' and '.join(said) or 'as they were trained'}."

    def _passes(self, averages: bool) -> tuple[Head | None, ScoreTable | None]:
        trainer, means, self._why_no_blend = self.run.trainer, None, ""
        with trial(trainer):
            try:
                if self.blend and (fit_loop.epoch_is_complete(trainer) or trainer.global_step == trainer.max_steps):
                    seen = self.features.take(self.run)
                    means = class_means(self.run, None if averages else seen)
            except UnusableHeadError as cause:
                self._why_no_blend = str(cause)
            return means, validation_table(self.run, means) if means or self.objective else None

    def _rule(self) -> tuple[DecisionRule, Tensor]:
        run = self.run
        rule = run.adapter.decision_rule(run.module)
        counts, drawn = (padded_counts(own, len(rule.offset)) for own in run.plan.priors())
        rule.objective = self.objective
        rule.set_priors(counts, run.adapter.learnt_prior(run.module, drawn))
        return rule, counts

    def _changed(self, target: Tensor | None, offset: Tensor | float, trained: Tensor) -> Tensor:
        return (trained if target is None else trained.lerp(target.to(trained), self.blend)) + offset

    def _columns(self, offset: Tensor) -> Tensor:
        return (offset.diff() if self.run.adapter.width == 1 else offset).cpu() / self.run.adapter.scale

    def _agreed[T](self, choice: T) -> T:
        return self.run.trainer.strategy.broadcast(choice)
