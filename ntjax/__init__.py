"""Find images on which chosen classifiers fail while others stay right."""

from ntjax import attacks, data
from ntjax.classifier import Classifier
from ntjax.errors import UsageError
from ntjax.experiments.api import Result, attack, load_model, release_check, score
from ntjax.experiments.options import Options, TcOptions
from ntjax.models.adapters import from_flax, from_function, from_predictor, from_timm, from_torch
from ntjax.models.onnx_files import from_onnx

__all__ = [
    "Classifier", "Options", "Result", "TcOptions", "UsageError", "attack", "attacks", "data", "from_flax",
    "from_function", "from_onnx", "from_predictor", "from_timm", "from_torch", "load_model", "release_check", "score",
]  # fmt: skip
