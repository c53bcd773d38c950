"""The whole methods of the SABI paper, each put together from parts."""

from lightning_imbalance.callbacks.part import Method
from lightning_imbalance.callbacks.sampling.adaptive_sampling import AdaptiveSampling
from lightning_imbalance.callbacks.sampling.history import PredictionHistory, Source
from lightning_imbalance.callbacks.sampling.pressure import SelectionPressure
from lightning_imbalance.callbacks.sampling.variance_sampling import VarianceSampling
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.core.labels import Labels
from lightning_imbalance.core.logits import LogitsExtractor


class SABI(Method):
    """Samples the examples whose wrong predictions keep changing, blended with a class prior by the Gini coefficient.

    Args:
        pressure: The selection pressure at the end of warm-up (s0).
        window: The predictions kept for each example (q). By default, as many as the warm-up had epochs.
        warmup_epochs: A fixed warm-up, in place of the one that follows the validation loss.
        max_warmup_epochs: A cap on the warm-up.
        max_warmup_fraction: A cap on the warm-up, as a share of the run's epochs.
        monitor: The name of the validation loss, if it is not a usual one.
        source: ``"train"`` reads predictions from the training forward pass. ``"refresh"`` runs a second pass.
        labels: The class id of every row of the loader's data set, if they cannot be found or are slow to read.
        logits: The name of the submodule that returns the logits, or a function ``(module, batch, outputs)``.
        allow_weighted_loss: Go on even if the module's loss has class weights.
        loader: Of several training loaders, the key or the place of the one to rebalance.
    """

    _prior_share: float | None = None

    def __init__(
        self,
        pressure: float = 100.0,
        window: int | None = None,
        warmup_epochs: int | None = None,
        max_warmup_epochs: int | None = None,
        max_warmup_fraction: float | None = None,
        monitor: str | None = None,
        source: Source = "train",
        labels: Labels | None = None,
        logits: str | LogitsExtractor | None = None,
        allow_weighted_loss: bool = False,
        loader: str | int | None = None,
    ) -> None:
        self.history = PredictionHistory(window, source, labels=labels, logits=logits, loader=loader)
        self.warmup = AdaptiveWarmup(warmup_epochs, max_warmup_epochs, max_warmup_fraction, monitor)
        self.pressure = SelectionPressure(pressure)
        self.sampling = AdaptiveSampling(self._prior_share, allow_weighted_loss)
        super().__init__(self.history, self.warmup, self.pressure, self.sampling)


class SAB(SABI):
    """:class:`SABI` without the class prior. It takes the same arguments."""

    _prior_share = 0.0


class RecencyBias(Method):
    """Samples the examples whose recent predictions differ, right or wrong, with a pressure that falls to 1.

    The Trainer needs ``max_epochs`` or ``max_steps``. The arguments mean what they do in :class:`SABI`.
    """

    def __init__(
        self,
        pressure: float = 100.0,
        window: int = 10,
        warmup_epochs: int = 10,
        max_warmup_fraction: float | None = None,
        source: Source = "train",
        labels: Labels | None = None,
        logits: str | LogitsExtractor | None = None,
        loader: str | int | None = None,
    ) -> None:
        self.history = PredictionHistory(
            window, source, count_correct=True, labels=labels, logits=logits, loader=loader
        )
        self.warmup = AdaptiveWarmup(warmup_epochs, max_fraction=max_warmup_fraction)
        self.pressure = SelectionPressure(pressure, schedule="exponential")
        self.sampling = AdaptiveSampling(prior_share=0.0)
        super().__init__(self.history, self.warmup, self.pressure, self.sampling)


class ActiveBias(Method):
    """Samples the examples whose true-class probability has varied most.

    ``smoothing`` is that of :class:`VarianceSampling`. The other arguments mean what they do in :class:`SABI`.
    """

    def __init__(
        self,
        smoothing: float | None = None,
        warmup_epochs: int = 10,
        max_warmup_fraction: float | None = None,
        source: Source = "train",
        labels: Labels | None = None,
        logits: str | LogitsExtractor | None = None,
        loader: str | int | None = None,
    ) -> None:
        self.history = PredictionHistory(source=source, labels=labels, logits=logits, loader=loader)
        self.warmup = AdaptiveWarmup(warmup_epochs, max_fraction=max_warmup_fraction)
        self.sampling = VarianceSampling(smoothing)
        super().__init__(self.history, self.warmup, self.sampling)
