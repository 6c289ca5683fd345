"""The architectures by name, and the step from their variables to a `Classifier`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from ntjax.classifier import Classifier, widest_dtype
from ntjax.errors import choose
from ntjax.models.densenet import DenseNet
from ntjax.models.layers import Network
from ntjax.models.resnet import ResNet
from ntjax.models.vgg import VGG

Variables = dict[str, Any]

_VGG_STAGES = {11: (1, 1, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
ARCHITECTURES: dict[str, Network] = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    **{f"vgg{depth}": VGG(stages) for depth, stages in _VGG_STAGES.items()},
    **{f"vgg{depth}_bn": VGG(stages, batch_norm=True) for depth, stages in _VGG_STAGES.items()},
    "densenet121": DenseNet((6, 12, 24, 16)),
    # Narrow networks train on a CPU in minutes.
    "resnet10_narrow": ResNet((1, 1, 1, 1), width=16),
    "resnet14_narrow": ResNet((1, 2, 2, 1), width=16),
    "resnet18_narrow": ResNet((2, 2, 2, 2), width=16),
    "vgg6_narrow": VGG((1, 1, 1, 1, 1), batch_norm=True, width=16),
    "vgg9_narrow": VGG((1, 2, 2, 2, 1), batch_norm=True, width=16),
    "vgg11_narrow": VGG(_VGG_STAGES[11], batch_norm=True, width=16),
    "densenet21_narrow": DenseNet((1, 2, 3, 2), width=32),
}

CIFAR_NORMALISATION = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
IMAGENET_NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PRECISIONS = ("auto", "float32", "bfloat16")
_CPU_HAS_BFLOAT16 = __cpu_features__.get("AVX512BF16", False)


def compute_dtype(precision: str) -> jnp.dtype:
    if choose("precision", precision, PRECISIONS) == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)


def resize(images: jax.Array, size: int | None) -> jax.Array:
    """Bring a batch to a model's own input size."""
    if size is None or images.shape[1:3] == (size, size):
        return images
    return jax.image.resize(images, (len(images), size, size, images.shape[3]), "bilinear")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A zoo network with its input size and classes. The `small` form has CIFAR-10's stem and normalisation."""

    name: str
    size: int = 32
    num_classes: int = 10
    small: bool = True

    def __post_init__(self) -> None:
        choose("model", self.name, ARCHITECTURES)

    def network(self, backend: str | None = None, train: bool = False) -> Network:
        base = ARCHITECTURES[self.name]
        return base.clone(num_classes=self.num_classes, small=self.small, backend=backend, train=train)

    def normalise(self, images: jax.Array, dtype: jnp.dtype) -> jax.Array:
        mean, std = np.array(CIFAR_NORMALISATION if self.small else IMAGENET_NORMALISATION, np.float32)
        return ((resize(images, self.size) - mean) / std).astype(dtype)

    def blank(self) -> jax.Array:
        return jnp.zeros((1, self.size, self.size, 3))

    def shapes(self) -> Variables:
        return _shapes(self)

    def init(self, seed: int) -> Variables:
        """Untrained `params` and `batch_stats`. NumPy draws them in less time than JAX takes to compile the draws."""
        rng = np.random.default_rng(seed)

        def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            if path[-1].key != "kernel":
                return np.full(like.shape, path[-1].key in ("scale", "var"), np.float32)
            deviation = 0.01 if like.ndim == 2 else (2 * like.shape[2] / like.size) ** 0.5  # He's, by fan-out.
            return deviation * rng.standard_normal(like.shape, np.float32)

        return jax.tree.map_with_path(draw, self.shapes())

    def classifier(self, variables: Variables, precision: str = "auto", backend: str | None = "auto") -> Classifier:
        """Freeze the network: fold its batch norm and lay out its kernels, for `backend` or for none."""
        backend = jax.default_backend() if backend == "auto" else backend
        weights = _freeze(self, backend, variables)
        wide = ARCHITECTURES[self.name].width >= 64  # Narrow networks gain little from bfloat16 on a CPU.
        if precision == "auto" and _CPU_HAS_BFLOAT16 and wide:
            precision = "bfloat16"
        fast = None if compute_dtype(precision) == jnp.float32 else _round(backend, weights)
        return Classifier(_Frozen(self, backend), weights, True, _Frozen(self, backend, stage=1), fast)


@functools.cache
def _shapes(architecture: Architecture) -> Variables:
    init = functools.partial(architecture.network().init, mutable=["params", "batch_stats"])
    return jax.eval_shape(lambda: init(jax.random.key(0), architecture.blank()))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _freeze(architecture: Architecture, backend: str | None, variables: Variables) -> Variables:
    return dict(architecture.network(backend).apply(variables, architecture.blank(), mutable="frozen")[1])


@functools.partial(jax.jit, static_argnums=0)
def _round(backend: str | None, weights: Variables) -> Variables:
    """The weights in bfloat16. A CPU gains only in matrix products, so there the rest stays in float32."""
    return jax.tree.map(lambda w: w.astype(jnp.bfloat16) if backend != "cpu" or w.ndim == 2 else w, weights)


@dataclasses.dataclass(frozen=True)
class _Frozen:
    """A frozen network's function. Equal architectures compare equal, so they share compiled code."""

    architecture: Architecture
    backend: str | None
    stage: int | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, weights: Variables, images: jax.Array) -> jax.Array:
        x = self.architecture.normalise(images, widest_dtype(weights))
        logits, kept = self.architecture.network(self.backend).apply(weights, x, mutable="intermediates")
        return logits if self.stage is None else kept["intermediates"]["stages"][self.stage]
