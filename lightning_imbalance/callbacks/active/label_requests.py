"""Stands between the active-learning loop and the people who label."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_imbalance.active.pool import EXAMPLE, Budget
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.seeding import seeded_generator
from lightning_imbalance.data.words import spans_in_text, word_offsets
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.labelling.answers import SKIP, Answer
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.labelling.inbox import take_in
from lightning_imbalance.labelling.items import Item
from lightning_imbalance.labelling.label_studio_server import LabelStudioServer
from lightning_imbalance.labelling.outbox import FORMATS, LabelFormat, write_request
from lightning_imbalance.labelling.status import disputes

LabelSource = Callable[[list[Item]], Sequence[Any]]
"""Gives a label for each item: a class, or a list of them or of ``(start, end, type)``; or ``None`` to skip it."""
_LEFT_TO_WORK_ON = 0.3  # the share of a round that people still have while the next is chosen


class LabelRequests:
    """Keeps the loop's picks in the ledger, and gets their labels through files, a server or a callable.

    ``pace`` has the shares of the budget for the seed set and for each query, where the user has set none.

    Attributes:
        budget: What is left for the seed set and the queries, after validation and test.
        has_asked: Whether this fit has asked for anything.
    """

    def __init__(
        self,
        run: Run,
        budget: Budget,
        pace: list[float | None],
        source: LabelSource | None,
        label_format: LabelFormat | None,
        server: str | None,
    ) -> None:
        self._run, self._source, self.has_asked = run, source, False
        self._data: PoolDataModule = run.trainer.datamodule  # type: ignore[attr-defined]
        if self._data.was_used:  # answers may have come since the last fit
            self._data.reopen()
        self._project = self._data.project
        self._format: LabelFormat = label_format or ("label-studio" if self._project.task == "tagging" else "csv")
        check_choice(
            "label_format", self._format, [name for name in FORMATS if name != "csv" or self._project.task != "tagging"]
        )
        if budget.unit != "examples":
            raise ConfigurationError(
                "People label whole items, so the budget must be in examples, without span queries."
            )
        run.until_fit_ends.enter_context(self._project.ledger.locked())
        run.until_fit_ends.callback(setattr, self._data, "has_loop", False)
        self._data.has_loop = self._data.was_used = True
        run.trainer.strategy.barrier()  # every rank has read the ledger before one adds to it
        if server is not None and (source is not None or run.trainer.world_size > 1):
            raise ConfigurationError("`label_studio` goes with neither `source` nor several devices.")
        self._server = None if server is None else LabelStudioServer(server, self._project)
        self.budget = self._allocate(budget, pace)
        if source is not None or any(question["split"] == "train" for question in self._project.asked().values()):
            self.collect()

    def picks(self, tokens: Tensor) -> Tensor:
        """Give the ledger's training questions as a table of picks."""
        places = {key: place for place, key in enumerate(self._train_ids())}
        asked = [(q["round"], places[key]) for key, q in self._project.asked().items() if q["split"] == "train"]
        rounds, examples = torch.tensor(asked, dtype=torch.long).reshape(-1, 2).T
        return torch.column_stack([rounds, examples, torch.zeros_like(rounds), tokens[examples]])

    def has_label(self, picks: Tensor) -> Tensor:
        """Mark the picks whose label stands."""
        labels, ids = self._project.labels(), self._train_ids()
        return torch.tensor([ids[example] in labels for example in picks[:, EXAMPLE].tolist()], dtype=torch.bool)

    def obstacle(self, number: int | None) -> str | None:
        """Say why round ``number``, or any at all, cannot be trained yet, if it cannot."""
        verdicts = self._project.verdicts()
        statuses = [(q["round"], verdicts[key][0]) for key, q in self._project.asked().items() if q["split"] == "train"]
        if not any(status == "labelled" for _, status in statuses):
            others = " The answers so far are for validation and test, which come first." * bool(self._project.labels())
            return f"Training has not begun, because none of the {len(statuses):,} training items has a label.{others}"
        if not self._data.has_split("val"):
            return "Training has not begun, because no validation item has a label. They come first in round 0."
        if number is not None and not any(asked_in == number and status != "pending" for asked_in, status in statuses):
            return f"Nothing was trained, because no item of round {number} has been answered."
        return None

    def ask(self, number: int, examples: Tensor, predicted: list[tuple[Any, float]] | None, is_last: bool) -> None:
        """Ask about training examples. ``predicted`` has each one's class or tag ids, with a confidence."""
        ids = self._train_ids()
        items = [self._data.items[ids[example]] for example in examples.tolist()]
        if predicted is not None:
            items = [
                replace(item, suggestion=self._spelt(item, own), confidence=confidence)
                for item, (own, confidence) in zip(items, predicted, strict=True)
            ]
        self._project.ask(items, "train", number)
        self.has_asked = True
        if self._source is not None or self._server is not None:
            self.collect(0 if is_last or not number else int(_LEFT_TO_WORK_ON * len(items)))
            self._run.loading.read_labels_again()
            self._run.progress.labels_digest, self._run.progress.content_digest = self._run.loading.digest, None

    def collect(self, most_pending: int = 0) -> None:
        """Have the callable answer all that is pending, or wait until few enough items are at the server."""
        if self._server is not None:
            self._server.wait(most_pending)
            self._data.take_new_labels()
        if self._source is None or not (items := self._project.with_status("pending")):
            return
        trainer, name = self._run.trainer, getattr(self._source, "__name__", type(self._source).__name__)
        values = trainer.strategy.broadcast(list(self._source(items)) if trainer.is_global_zero else None)
        assert values is not None
        if len(values) != len(items):
            raise ConfigurationError(f"The source {name} gave {len(values)} labels for {len(items)} items.")
        answers = [
            Answer(f"{name}, {i.id}", i.id, SKIP if v is None else v, name) for i, v in zip(items, values, strict=True)
        ]
        for message in take_in(self._project, answers):
            rank_zero_info(message)
        self._data.take_new_labels()

    def reports(self) -> list[dict[str, float]]:
        """Give the reports of the rounds so far."""
        return self._project.reports()

    def record(self, report: dict[str, float]) -> None:
        """Keep a round's report, for the learning curve."""
        self._project.ledger.add(
            [{"event": "report", "scores": {k: v for k, v in report.items() if not math.isnan(v)}}]
        )

    def hand_over(self, obstacle: str | None = None) -> str:
        """Write what is pending, and give what the user should do next."""
        project = self._project
        if project.with_status("pending"):
            advice = write_request(project, self._format)
        elif obstacle is not None:
            advice = "Answer some of the items that were skipped."
        else:
            advice = f"Nothing more is being asked. To go on, raise the budget. The labels: {project.ledger.path}"
        return "\n".join(filter(None, [obstacle, disputes(project), advice]))

    def _allocate(self, budget: Budget, pace: list[float | None]) -> Budget:
        """Fix the budget as a count, and the first time set aside random validation and test items."""
        project, items, splitter = self._project, self._data.items, self._data.splitter
        recorded = list(project.ledger.of_kind("budget"))
        if not recorded or repr(recorded[-1]["given"]) != repr(budget.total):  # a share does not grow with the pool
            recorded.append(
                {"event": "budget", "given": budget.total, "items": budget.count(len(items)), "paces": True}
            )
            project.ledger.add(recorded[-1:])
        total, first = recorded[-1]["items"], min(recorded[0]["items"], len(items))
        if recorded[0].get("paces"):  # in a project of version 0.1 the rounds are shares of the pool
            initial, step = (share and max(round(share * first), 2) for share in pace)
            budget = replace(budget, initial=initial or budget.initial, step=step or budget.step)
        if not any(question["split"] == "train" for question in project.asked().values()):
            usable = min(total, len(items))
            given = {*self._data.given_rows["split"], *(question["split"] for question in project.asked().values())}
            test = 0 if "test" in given else round(splitter.test_fraction * usable)
            val = 0 if "val" in given else max(round(splitter.val_fraction * (usable - test)), 1)
            if len(project.asked()) + test + val >= usable:
                raise ConfigurationError(f"A budget of {usable} items leaves none for training.")
            free = sorted(items.keys() - project.asked().keys())
            order = torch.randperm(len(free), generator=seeded_generator(splitter.seed, "held out")).tolist()
            project.ask([items[free[place]] for place in order[:val]], "val", 0)
            project.ask([items[free[place]] for place in order[val : val + test]], "test", 0)
            self._data.take_new_labels()
            self._announce(replace(budget, total=usable - len(project.asked())), usable)
        held_out = sum(question["split"] != "train" for question in project.asked().values())
        return replace(budget, total=max(total - held_out, 1))

    def _announce(self, budget: Budget, total: int) -> None:
        splits = [question["split"] for question in self._project.asked().values()]
        size = len(self._data.items) - len(splits)
        seed = max(budget.by_round(0, size), 1)
        rank_zero_info(
            f"The budget of {total:,} labels, from a pool of {len(self._data.items):,}: {splits.count('val'):,} for "
            f"validation, {splits.count('test'):,} for test, a seed set of {seed:,}, "
            f"and {budget.limit(size) - seed:,} for queries."
        )

    def _train_ids(self) -> list[str]:
        return self._data.rows["id"][self._data.rows["split"] == "train"].tolist()

    def _spelt(self, item: Item, predicted: Any) -> Any:
        names = self._data.served_class_names
        if self._project.multi_label:
            return list(compress(names, predicted))
        if self._project.task != "tagging":
            return names[predicted]
        offsets = word_offsets(item.input, "words")
        return [list(span) for span in spans_in_text([names[tag] for tag in predicted[: len(offsets)]], offsets)]
