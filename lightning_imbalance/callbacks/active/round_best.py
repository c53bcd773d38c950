"""Keeps the best model of an active-learning round, in a form that goes into a checkpoint."""

import math
from typing import Any

from torch import Tensor

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.integration.rounds import monitored_score
from lightning_imbalance.metrics.scores import validation_loss


def best_so_far(best: dict[str, Any], run: Run) -> dict[str, Any]:
    """Give ``best``, or the model just validated if it is better. With no monitor, give only what was ``logged``."""
    metrics, monitor = run.progress.validated, monitored_score(run.trainer)
    logged = {name: value for name, value in metrics.items() if "val" in name.lower()}
    if monitor is None or monitor[0] not in metrics:
        return {"logged": logged}
    name, sign = monitor
    score, to_beat = run.trainer.strategy.broadcast(sign * metrics[name]), best.get("score", -math.inf)
    ties_and_wins = score == to_beat and validation_loss(metrics) < validation_loss(best.get("logged", {}))
    if not (score > to_beat or run.trainer.strategy.broadcast(ties_and_wins)):
        return best
    found = {"score": score, "logged": {**logged, name: sign * score}, "round": run.progress.round}
    return {**found, "weights": weights_of(run)}


def weights_of(run: Run) -> dict[str, Any]:
    """Copy the module's state to the CPU."""
    state = run.trainer.lightning_module.state_dict()
    return {name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for name, value in state.items()}
