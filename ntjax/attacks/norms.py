"""The shapes that a budget can take. Each acts on one example's perturbation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Norm(NamedTuple):
    size: Callable[[jax.Array], jax.Array]
    steepest: Callable[[jax.Array], jax.Array]  # The step of size 1 that gains most along a vector.
    project: Callable[[jax.Array, float], jax.Array]
    sample: Callable[[jax.Array, tuple[int, ...]], jax.Array]  # A random point of the unit ball.


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x))


def _unit(x: jax.Array) -> jax.Array:
    x = x / jnp.maximum(jnp.abs(x).max(), 1e-30)  # The squares of a tiny gradient would underflow.
    return x / jnp.maximum(_length(x), 1)


def _sample_l2(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    heading, radius = jax.random.split(key)
    return _unit(jax.random.normal(heading, shape)) * jax.random.uniform(radius)


LINF = Norm(
    size=lambda delta: jnp.abs(delta).max(),
    steepest=jnp.sign,
    project=lambda delta, eps: jnp.clip(delta, -eps, eps),
    sample=lambda key, shape: jax.random.uniform(key, shape, minval=-1),
)
L2 = Norm(_length, _unit, lambda delta, eps: delta * (eps / jnp.maximum(_length(delta), eps)), _sample_l2)
NORMS = {"linf": LINF, "l2": L2}
