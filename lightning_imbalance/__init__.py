"""Class-imbalance methods for PyTorch Lightning. Each public name is imported on first use."""

__lazy_modules__ = [
    "lightning_imbalance",
    "lightning_imbalance.callbacks.active.ddsud",
    "lightning_imbalance.callbacks.active.loop",
    "lightning_imbalance.callbacks.auto_tuning",
    "lightning_imbalance.callbacks.rebalance.callback",
    "lightning_imbalance.callbacks.rebalance.cosine_start",
    "lightning_imbalance.callbacks.sampling.adaptive_sampling",
    "lightning_imbalance.callbacks.sampling.history",
    "lightning_imbalance.callbacks.sampling.methods",
    "lightning_imbalance.callbacks.sampling.pressure",
    "lightning_imbalance.callbacks.sampling.variance_sampling",
    "lightning_imbalance.callbacks.sampling.warmup",
    "lightning_imbalance.callbacks.sampling.weighted_sampling",
    "lightning_imbalance.callbacks.wandb_report",
    "lightning_imbalance.cli.compare",
    "lightning_imbalance.core.protocols",
    "lightning_imbalance.core.sampler",
    "lightning_imbalance.data.image",
    "lightning_imbalance.data.tagging",
    "lightning_imbalance.data.text",
    "lightning_imbalance.errors",
    "lightning_imbalance.labelling.datamodules",
    "lightning_imbalance.modules.image",
    "lightning_imbalance.modules.tagger",
    "lightning_imbalance.modules.text",
    "lightning_imbalance.serving.predictor",
    "lightning_imbalance.serving.storage",
]

from lightning_imbalance import metrics, nn
from lightning_imbalance.callbacks.active.ddsud import DDSUD
from lightning_imbalance.callbacks.active.loop import ActiveLearningLoop
from lightning_imbalance.callbacks.auto_tuning import AutoTuning
from lightning_imbalance.callbacks.rebalance.callback import Rebalance
from lightning_imbalance.callbacks.rebalance.cosine_start import CosineHeadStart
from lightning_imbalance.callbacks.sampling.adaptive_sampling import AdaptiveSampling
from lightning_imbalance.callbacks.sampling.history import PredictionHistory
from lightning_imbalance.callbacks.sampling.methods import SAB, SABI, ActiveBias, RecencyBias
from lightning_imbalance.callbacks.sampling.pressure import SelectionPressure
from lightning_imbalance.callbacks.sampling.variance_sampling import VarianceSampling
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.callbacks.sampling.weighted_sampling import WeightedSampling
from lightning_imbalance.callbacks.wandb_report import WandbReport
from lightning_imbalance.cli.compare import compare
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.core.sampler import RebalancedSampler
from lightning_imbalance.data.image import ImageDataModule
from lightning_imbalance.data.tagging import TaggingDataModule
from lightning_imbalance.data.text import TextDataModule
from lightning_imbalance.errors import ImbalanceError
from lightning_imbalance.labelling.datamodules import ImagePoolDataModule, TaggingPoolDataModule, TextPoolDataModule
from lightning_imbalance.modules.image import ImageClassifier
from lightning_imbalance.modules.tagger import SequenceTagger
from lightning_imbalance.modules.text import TextClassifier
from lightning_imbalance.serving.predictor import Predictor, load
from lightning_imbalance.serving.storage import export

__all__ = [
    "DDSUD",
    "SAB",
    "SABI",
    "ActiveBias",
    "ActiveLearningLoop",
    "AdaptiveSampling",
    "AdaptiveWarmup",
    "AutoTuning",
    "BatchScores",
    "CosineHeadStart",
    "ImageClassifier",
    "ImageDataModule",
    "ImagePoolDataModule",
    "ImbalanceError",
    "PredictionHistory",
    "Predictor",
    "Rebalance",
    "RebalancedSampler",
    "RecencyBias",
    "SelectionPressure",
    "SequenceTagger",
    "TaggingDataModule",
    "TaggingPoolDataModule",
    "TextClassifier",
    "TextDataModule",
    "TextPoolDataModule",
    "VarianceSampling",
    "WandbReport",
    "WeightedSampling",
    "compare",
    "export",
    "load",
    "metrics",
    "nn",
]
