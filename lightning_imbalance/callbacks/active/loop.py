"""Active learning, with all rounds in one ``Trainer.fit``."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_imbalance.active import STRATEGIES, Strategy
from lightning_imbalance.active.on_features import FeatureStrategy
from lightning_imbalance.active.pool import EXAMPLE, ROUND, Budget, Pool, Unit
from lightning_imbalance.active.query import Query, shuffled_pool
from lightning_imbalance.active.round_scores import announce, labelled_so_far, scores_on, write_tables
from lightning_imbalance.active.self_training import model_labels, with_model_labels
from lightning_imbalance.callbacks.active.feature_rounds import FeatureRounds
from lightning_imbalance.callbacks.active.label_requests import LabelRequests, LabelSource
from lightning_imbalance.callbacks.active.round_best import best_so_far, weights_of
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.integration import fit_loop, rounds
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.labelling.outbox import LabelFormat


class ActiveLearningLoop(Part):
    """Trains on a small labelled set, asks for the labels that the strategy wants most, and starts again.

    The training loader is the pool, and its labels are held back until they are asked for. With a
    :class:`PoolDataModule` there are none to hold back: the fit trains one round, writes what is to be labelled and
    ends, or asks ``source`` and goes on.

    The Trainer's ``max_epochs`` is the length of a round, which EarlyStopping may shorten. If a ModelCheckpoint or
    EarlyStopping monitors a score, each round ends with its best weights.

    With this package's classifiers, the last four strategies run their rounds on features that are encoded once, with
    a light head. The model then trains in one last round; a frozen one just takes that head.

    ``initial``, ``step`` and ``budget`` are counts of ``unit``, or as floats up to 1 shares of the pool.

    Args:
        strategy: A :class:`Strategy`, or ``random``, ``entropy``, ``token-entropy``, ``margin``,
            ``least-confidence``, ``mnlp``, ``easal``, ``ddud``, ``sud``, ``ddsud``, ``frugal``, ``badge``,
            ``k-centre`` or ``random-on-features``.
        initial: The size of the seed set. By default 5% of the pool, or with people 5% of the budget.
        step: What each query adds. By default 5% of the pool, or with people 10% of the budget. On features, both are
            a tenth of the budget.
        budget: The most that is labelled in all, the seed set included.
        unit: ``examples`` or ``tokens``. By default tokens for a strategy that asks for spans, otherwise examples.
        min_steps: Lengthen the epochs of a round that would have fewer optimiser steps, by repeating its examples.
        self_training: For tagging, end with one more round of this many epochs, which asks for nothing: the model
            labels the words of the pool that it is sure of. It is kept only if it is better on validation data.
        warm_start: Go on from the last round's weights. The optimiser and schedule start afresh either way.
        patience: Stop after this many rounds without a better validation score.
        min_delta: The least gain that counts as better.
        test_loader: Scored after each round, for the report only. By default, our DataModules' test split.
        output_dir: Where ``rounds.csv`` and ``picks.csv`` go. By default, the Trainer's ``log_dir``.
        source: Labels a pool's items at once, in place of people and files.
        label_format: Of the files that people get: ``csv`` (the default for classes), ``label-studio`` (the default
            for tagging) or ``doccano``.
        label_studio: The address of a Label Studio server, in place of files. The fit then lasts until the budget is
            spent. The token comes from the environment variable ``LABEL_STUDIO_API_KEY``.
        hints: On features, a few texts or image paths for some classes, near which to look first. An empty list
            stands for the class's name. With people, every class of a text pool has its name as a hint by default.
        train_now: On features, train on the labels so far and ask for nothing.

    Attributes:
        rounds: The report of each finished round.
        picks: A row for each labelled example: its round, its place among the loader's rows, and the bounds of its
            labelled tokens.
        next_step: With a pool, what the user should do now that the fit has ended.
    """

    role = "rows"
    saved = ("picks", "rounds", "number", "initial_weights", "best", "stop_asked", "finished", "guesses", "head")

    def __init__(
        self,
        strategy: str | Strategy = "entropy",
        initial: int | float | None = None,
        step: int | float | None = None,
        budget: int | float = 0.25,
        unit: Unit | None = None,
        min_steps: int = 0,
        self_training: int = 0,
        warm_start: bool = False,
        patience: int | None = None,
        min_delta: float = 0.0,
        test_loader: DataLoader | None = None,
        output_dir: str | None = None,
        source: LabelSource | None = None,
        label_format: LabelFormat | None = None,
        label_studio: str | None = None,
        hints: dict[str, list[str]] | None = None,
        train_now: bool = False,
    ) -> None:
        if isinstance(strategy, str):
            check_choice("strategy", strategy, STRATEGIES)
            strategy = STRATEGIES[strategy]()
        self.strategy = strategy
        self._unit, self._pace = unit, (initial, step)
        initial, step = strategy.seed_share if initial is None else initial, 0.05 if step is None else step
        self.budget = Budget(initial, step, budget, unit or _usual_unit(strategy))
        if min_steps < 0 or self_training < 0:
            raise ConfigurationError("`min_steps` and `self_training` must be 0 or more.")
        self.min_steps = min_steps
        self.self_training = self_training
        self.warm_start = warm_start
        self.patience = patience
        self.min_delta = min_delta
        self.test_loader = test_loader
        self.output_dir = output_dir
        self.source = source
        self.label_format, self.label_studio = label_format, label_studio
        self.hints, self.train_now = hints, train_now
        self.reset()

    @override
    def reset(self) -> None:
        self.picks = torch.empty(0, 4, dtype=torch.long)
        self.rounds: list[dict[str, float]] = []
        self.number = 0
        self.initial_weights: dict[str, Any] | None = None
        self.best: dict[str, Any] = {}
        self.guesses: dict[str, Tensor] = {}
        self.head: dict[str, Tensor] = {}
        self.stop_asked = self.finished = False
        self.next_step: str | None = None

    @override
    def connect(self, run: Run) -> None:
        trainer = run.trainer
        if trainer.max_epochs is not None and trainer.max_epochs < 1:
            raise ConfigurationError("Active learning takes the length of a round from the Trainer's `max_epochs`.")
        if self.patience is not None and rounds.monitored_score(trainer) is None:
            raise ConfigurationError("`patience` needs a ModelCheckpoint or EarlyStopping with a `monitor`.")
        self._epochs_per_round = trainer.max_epochs or 1000  # Lightning's own default
        shortest = min(self._epochs_per_round, self.self_training or math.inf)
        if (trainer.check_val_every_n_epoch or 1) > shortest:
            raise ConfigurationError(
                f"A round of {shortest} epoch(s) may not be validated: lower `check_val_every_n_epoch`."
            )
        self._requests = None
        self._suit_strategy(run)
        if isinstance(trainer.datamodule, PoolDataModule):  # type: ignore[attr-defined]
            if self.warm_start and self._waits_for_files:
                raise ConfigurationError("Rounds that wait for people start from the ledger alone, so not warm.")
            shares = (0.1 if self._on_features else 0.05, 0.1)
            pace = [share if given is None else None for given, share in zip(self._pace, shares, strict=True)]
            self._requests = LabelRequests(run, self.budget, pace, self.source, self.label_format, self.label_studio)
        elif self.source or self.label_format or self.label_studio:
            raise ConfigurationError("Real labelling needs a pool: use the task text-pool, image-pool or tagging-pool.")
        self._has_optimizers = False
        run.needs.add("scoring")
        run.until_fit_ends.callback(rounds.set_max_epochs, trainer, trainer.max_epochs)
        run.until_fit_ends.enter_context(rounds.early_stops_redirected(trainer, lambda: self._stop_early(run)))

    def choose_rows(self, run: Run) -> None:
        """Give a new plan the rows that have labels, before its first draw."""
        if (self.strategy.asks_for_spans or self.self_training) and not (
            run.plan.available.are_tags or self._on_features
        ):
            raise ConfigurationError("Asking for spans of words, and `self_training`, need a tagging task.")
        if self._requests is not None:
            self._follow_ledger(run, self._requests)
        if self._on_features and not self.head:
            self._rounds_on_features(run)
        elif not len(self.picks):
            self._ask(run, shuffled_pool(self._pool(run), run.plan.seed, 0))
        if self._requests is not None and not self.head and (obstacle := self._obstacle()):
            self.finished = True
            run.until_fit_ends.enter_context(rounds.without_validation(run.trainer))
            self._hand_over(self._requests, obstacle)
        else:
            run.plan.examples = self._examples(run)
        self._size_round(run)
        if self._has_optimizers:
            self._allow_epochs(run)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The optimisers exist now, sized for one round, and a checkpoint has not yet been loaded into them.
        self._reset_optimizers = rounds.OptimizerReset(trainer)
        self._has_optimizers = True
        if self._requests is not None:  # whether there is anything to train on must be known before the sanity check
            fit_loop.load_training_loader(trainer)
        self._allow_epochs(self._run)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trains_again = not self._on_features and (self.self_training or not self._waits_for_files)
        if self.initial_weights is None and trains_again and not self.warm_start:
            self.initial_weights = weights_of(self._run)
        if self._gives_head and not (self._run.progress.epoch or self._run.progress.batches):
            pl_module.get_submodule("head").load_state_dict(self.head)
        self._allow_epochs(self._run)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._round_is_over and not self.finished:
            self._begin_round(self._run)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._head_is_the_model:  # it has been fitted, and the epoch only leads to a validation and a checkpoint
            pl_module.zero_grad(set_to_none=True)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.best = best_so_far(self.best, self._run)

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        assert run.round_epochs is not None
        if self.stop_asked or run.epochs_done + 1 >= run.round_epochs:
            self._end_round(run, epochs=run.epochs_done + 1)
        return {}

    @property
    def _round_is_over(self) -> bool:
        return bool(self.rounds) and self.rounds[-1]["round"] == self.number

    @property
    def _is_last_round(self) -> bool:
        """Whether the round is one that comes after all the asking."""
        return bool(self.guesses or self.head)

    @property
    def _on_features(self) -> bool:
        return isinstance(self.strategy, FeatureStrategy)

    @property
    def _gives_head(self) -> bool:
        return bool(self.head and self._run.adapter.heads)

    @property
    def _head_is_the_model(self) -> bool:
        return self._gives_head and self._run.module.tuning == "frozen"

    @property
    def _waits_for_files(self) -> bool:
        has_pool = isinstance(self._run.trainer.datamodule, PoolDataModule)  # type: ignore[attr-defined]
        return has_pool and not (self.source or self.label_studio)

    def _suit_strategy(self, run: Run) -> None:
        self._run = run
        if getattr(run.module, "task", None) in ("TextClassifier", "ImageClassifier"):
            self.strategy = self.strategy.for_classifier()
        elif self._on_features:
            raise ConfigurationError(f"{type(self.strategy).__name__} needs a TextClassifier or an ImageClassifier.")
        if isinstance(run.trainer.datamodule, PoolDataModule):  # type: ignore[attr-defined]
            self.strategy = self.strategy.for_whole_items()
        self.budget = replace(self.budget, unit=self._unit or _usual_unit(self.strategy))
        if self._on_features and self.budget.unit != "examples":
            raise ConfigurationError("Rounds on features count their budget in examples.")
        if (self.hints or self.train_now) and not self._on_features:
            raise ConfigurationError("`hints` and `train_now` need a classifier, and a strategy such as frugal.")

    def _obstacle(self) -> str | None:
        if self._requests is None:
            return None
        return self._requests.obstacle(None if self.train_now else self.number - self._is_last_round)

    def _rounds_on_features(self, run: Run) -> None:
        """Go through the rounds for as long as answers come, and at their end fit the head for the last one."""
        strategy = cast("FeatureStrategy", self.strategy)
        if self._requests is None:
            tenth = max(self.budget.limit(len(run.plan.available)) / 10, 1.001)  # a count, not a share
            self.budget = replace(self.budget, initial=self._pace[0] or tenth, step=self._pace[1] or tenth)
        if len(self.picks) and self._obstacle():
            return
        is_text_pool = getattr(run.trainer.datamodule, "task", None) == "text"  # type: ignore[attr-defined]
        hints = {name: [] for name in run.class_names if is_text_pool} if self.hints is None else self.hints
        features = FeatureRounds(run, lambda: self._held_out_loaders(run.trainer), hints)
        if not len(self.picks):
            self._ask(run, features.rank(self._pool(run), strategy, 0))
        while not self._obstacle():
            pool = self._pool(run)
            self._report(run, labelled_so_far(pool, pool.labelled(), run.class_names) | features.learn(pool))
            is_done_asking = self.train_now or self._is_done_asking(run)
            self.number += 1
            run.enter_round(self.number)
            if is_done_asking:
                self.head = features.final_head(pool)
                return
            self._ask(run, features.rank(pool, strategy, self.number), suggest=features.suggestions)

    def _follow_ledger(self, run: Run, requests: LabelRequests) -> None:
        """Take up the round that the ledger has reached. No checkpoint is needed for that."""
        self.picks = requests.picks(run.plan.available.sizes)
        self.number = int(self.picks[-1, ROUND]) + self._is_last_round if len(self.picks) else 0
        self.rounds = self.rounds or [report for report in requests.reports() if report["round"] < self.number]
        run.enter_round(self.number)

    def _ask(
        self, run: Run, ranked: Tensor, spans: Tensor | None = None, suggest: Callable[[Tensor], Any] | None = None
    ) -> None:
        """Pick this round's examples, best first, and get their labels."""
        pool = self._pool(run)
        pool.take(self.number, ranked, spans)
        picked, self.picks = pool.picks[len(self.picks) :, EXAMPLE], pool.picks
        if self._requests is not None:
            self._requests.ask(self.number, picked, suggest and suggest(picked), is_last=pool.is_spent(self.number))

    def _hand_over(self, requests: LabelRequests, obstacle: str | None = None) -> None:
        self.next_step = requests.hand_over(None if requests.has_asked and self.number else obstacle)
        rank_zero_info(self.next_step)

    def _query(self, run: Run) -> None:
        """Get the next round's labels: by asking, or once that is over from the model."""
        is_done_asking = self._is_done_asking(run)
        self.number += 1
        query = Query(run.trainer, run.plan, run.score, self.number)
        if is_done_asking:
            self.guesses = model_labels(query, self._pool(run))
        else:
            self._ask(run, *query.rank(self._pool(run), self.strategy), query.suggestions)

    def _is_done_asking(self, run: Run) -> bool:
        return self._pool(run).is_spent(self.number, self.strategy.asks_again) or self._on_plateau(run.trainer)

    def _may_self_train(self, run: Run) -> bool:
        words_are_left = self._pool(run).tokens_spent() < run.plan.available.sizes.sum()
        return bool(self.self_training and not self._is_last_round and words_are_left)

    def _examples(self, run: Run) -> Targets:
        return with_model_labels(run.plan.available, **self.guesses) if self.guesses else self._pool(run).labelled()

    def _stop_early(self, run: Run) -> None:
        self.stop_asked = True
        if not run.progress.batches and not self._round_is_over:  # the epoch has been closed already
            self._end_round(run, epochs=run.epochs_done)

    def _end_round(self, run: Run, epochs: int) -> None:
        trainer, examples = run.trainer, run.plan.examples
        if "weights" in self.best:
            run.module.load_state_dict(self.best["weights"])
        run.progress.weights_are_final = True
        report = {**labelled_so_far(self._pool(run), examples, run.class_names), "epochs": epochs}
        if self.guesses and "score" in self.best:
            report["kept"] = self.best.get("round") == self.number
            if not report["kept"]:
                rank_zero_info("Self-training was no better on validation data, so the model before it is kept.")
        if self.number and not self._is_last_round:
            report["beta"] = self.strategy.diversity_weight(self.number - 1)
        report |= self.best.get("logged", {})
        if (loader := self._test_loader(trainer)) is not None:
            report |= scores_on(loader, trainer, run.adapter, examples)
        self._report(run, report)
        is_done_asking = self._is_last_round or self._is_done_asking(run)
        self.finished = (is_done_asking and not self._may_self_train(run)) or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
        if self.finished or not is_done_asking:  # otherwise self-training has to beat it
            self.best = {}
        if self._requests is not None:
            if not (self.finished or is_done_asking) and self._waits_for_files:
                self._query(run)
                self.finished = True
            if self.finished:
                self._hand_over(self._requests)
        if self.finished:
            rounds.set_max_epochs(trainer, trainer.current_epoch + 1)

    def _report(self, run: Run, values: dict[str, float]) -> None:
        trainer, report = run.trainer, {"round": self.number, **values}
        self.rounds = [*self.rounds, report]
        run.log_metrics({f"active/{name}": value for name, value in report.items()})
        folder = Path(self.output_dir or trainer.log_dir or trainer.default_root_dir)
        if trainer.is_global_zero:
            write_tables(folder, self.rounds, self.picks, run.plan.available.rows)
        announce(report)
        if self._requests is not None:
            self._requests.record(report)

    def _begin_round(self, run: Run) -> None:
        trainer = run.trainer
        self._query(run)
        self.stop_asked = False
        self._size_round(run)
        run.begin_round(self._examples(run))
        if self.initial_weights is not None:
            trainer.lightning_module.load_state_dict(self.initial_weights)
        trainer.lightning_module.zero_grad()
        run.share_class_counts()
        run.loading.recount()
        self._reset_optimizers()
        rounds.reset_monitors(trainer, checkpoints=not self.guesses)
        self._allow_epochs(run)
        run.seed_at("epoch")

    def _size_round(self, run: Run) -> None:
        """Show the Trainer a single round, so that ``estimated_stepping_batches`` sizes the schedule for one."""
        run.round_epochs = self.self_training if self.guesses else self._epochs_per_round
        run.plan.fewest_batches = math.ceil(self.min_steps / run.round_epochs) * run.trainer.accumulate_grad_batches
        if self._head_is_the_model:
            run.round_epochs, run.plan.fewest_batches = run.trainer.check_val_every_n_epoch or 1, 0
        rounds.set_max_epochs(run.trainer, run.round_epochs)

    def _allow_epochs(self, run: Run) -> None:
        """Let the Trainer reach the first epoch of the next round, unless there is none."""
        progress = run.progress
        if self.finished:
            rounds.set_max_epochs(run.trainer, progress.epochs_before + progress.epoch)
        elif run.round_epochs is None:  # the loader has not been asked for yet
            rounds.set_max_epochs(run.trainer, -1)
        else:
            first = max(
                progress.epochs_before + progress.round_start, 0 if progress.epoch else run.trainer.current_epoch
            )
            rounds.set_max_epochs(run.trainer, first + run.round_epochs + 1)

    def _on_plateau(self, trainer: Trainer) -> bool:
        if self.patience is None or (monitor := rounds.monitored_score(trainer)) is None:
            return False
        scores = [monitor[1] * report[monitor[0]] for report in self.rounds if monitor[0] in report]
        earlier, recent = scores[: -self.patience], scores[-self.patience :]
        return bool(earlier) and max(recent) <= max(earlier) + self.min_delta

    def _pool(self, run: Run) -> Pool:
        picks = self.picks
        if self._requests is None:
            return Pool(run.plan.available, self.budget, picks)
        return Pool(run.plan.available, self._requests.budget, picks, self._requests.has_label(picks))

    def _held_out_loaders(self, trainer: Trainer) -> dict[str, DataLoader]:
        data = trainer.datamodule  # type: ignore[attr-defined]
        val = data.val_dataloader() if isinstance(data, SplitDataModule) and data.has_split("val") else None
        return {
            split: own for split, own in {"val": val, "test": self._test_loader(trainer)}.items() if own is not None
        }

    def _test_loader(self, trainer: Trainer) -> DataLoader | None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if self.test_loader is None and isinstance(data, SplitDataModule) and data.has_split("test"):
            return data.test_dataloader()
        return self.test_loader


def _usual_unit(strategy: Strategy) -> Unit:
    return "tokens" if strategy.asks_for_spans else "examples"
