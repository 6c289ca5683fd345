"""Losses map one example's logits and label to a scalar that rises as the model goes wrong."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def _wrong(logits: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)


def margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    """The best wrong logit minus the true one: positive when the model is fooled, and zero on a tie."""
    return _wrong(logits, label).max() - logits[label]


def margin_loss(logits: jax.Array, label: jax.Array) -> jax.Array:
    """The paper's Eq. 1b. Unlike cross-entropy, it keeps its slope where the model is confidently right."""
    return jax.nn.logsumexp(_wrong(logits, label)) - logits[label]


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(logits)[label]


def logit_scale(logits: jax.Array) -> jax.Array:
    """The unit that makes margins comparable between models: about 1 for a usual network."""
    return jnp.maximum(logits.std(-1) / 4, 1e-20)


def soft_margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    """Eq. 1b at the logits' own temperature, so that scaling the logits only scales it."""
    scale = jax.lax.stop_gradient(logit_scale(logits))
    return scale * margin_loss(logits / scale, label)


LOSSES: dict[str, Loss] = {"margin": margin_loss, "cross_entropy": cross_entropy}
