"""What every part of ntjax means by a model."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from ntjax.errors import require

NO_GRADIENTS = "gives no gradients. Give it a shadow (gray_box.py), or use black_box.py or release_check.py."

Apply = Callable[[Any, Any], Any]


def widest_dtype(weights: Any) -> jnp.dtype:
    return jnp.result_type(*{w.dtype for w in jax.tree.leaves(weights)})


class Classifier(struct.PyTreeNode):
    """A pytree of a static function and its weights: NHWC images in [0, 1] go in, and logits come out.

    Pass it to `jit` as an argument, so that its weights are not compiled in.

    >>> model = Classifier(lambda w, images: images.mean((1, 2)) @ w, jnp.eye(3))
    >>> model(jnp.ones((5, 8, 8, 3))).shape
    (5, 3)

    Attributes:
        apply: `(weights, images) -> logits`, in inference mode.
        weights: Any pytree of arrays.
        differentiable: False for a model that only predicts. Its `apply` runs on NumPy arrays, outside `jit`.
        features: `(weights, images) -> activations` of an early stage, channels last. The zoo's networks have it.
        fast_weights: The weights in a lower precision, for gradients. `apply` keeps activations in their widest type.
    """

    apply: Apply = struct.field(pytree_node=False)
    weights: Any = None
    differentiable: bool = struct.field(pytree_node=False, default=True)
    features: Apply | None = struct.field(pytree_node=False, default=None)
    fast_weights: Any = None

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.apply(self.weights, images).astype(jnp.float32)

    @property
    def from_zoo(self) -> bool:
        return self.features is not None

    def with_weights(self, weights: Any) -> Self:
        return type(self)(self.apply, weights, self.differentiable, self.features)

    def fast(self) -> Self:
        """The model that attacks differentiate."""
        require(self.differentiable, f"A model {NO_GRADIENTS}")
        return self if self.fast_weights is None else self.with_weights(self.fast_weights)
