"""Logits of many uint8 images. Every verdict comes from here."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntjax.batching import Batcher
from ntjax.classifier import Classifier, widest_dtype
from ntjax.data.dataset import chunks

CLOSE = 0.05  # A lead of the top class, in standard deviations of the logits, that float16 is not trusted with.


@jax.jit
def _exact(model: Classifier, pixels: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        return model(pixels.astype(jnp.float32) / 255)


@jax.jit
def _estimate(model: Classifier, pixels: jax.Array) -> jax.Array:
    return model.with_weights(jax.tree.map(lambda w: w.astype(jnp.float16), model.weights))(pixels / 255)


def score(batcher: Batcher, model: Classifier, pixels: Any, rows: np.ndarray | None = None) -> np.ndarray:
    """The logits of these rows (all by default), whose top class is the one that true float32 gives.

    Where all the fast weights have 16 bits, large batches run in float16, and only their close calls again in float32.
    """
    rows = np.arange(len(pixels)) if rows is None else rows
    if not model.differentiable:  # Such a model may be paid by the image, so it is sent no padding.
        batches = (np.asarray(pixels)[batch].astype(np.float32) / 255 for batch in chunks(rows, batcher.size))
        return np.concatenate([model.apply(model.weights, batch) for batch in batches])
    exact = functools.partial(_exact, model)
    if model.fast_weights is None or widest_dtype(model.fast_weights) == jnp.float32 or batcher.is_few(len(rows)):
        return batcher.collect(exact, pixels, rows=rows)
    logits = dataclasses.replace(batcher, shrink=1).collect(functools.partial(_estimate, model), pixels, rows=rows)
    with np.errstate(invalid="ignore"):  # An overflow counts as a close call.
        close = ~(np.ptp(np.partition(logits, -2)[:, -2:], 1) > CLOSE * logits.std(1))
    if close.any():
        logits[close] = dataclasses.replace(batcher, size=batcher.small, shrink=1).collect(
            exact, pixels, rows=rows[close]
        )
    return logits


def margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`attacks.margin` on the host, where arrays of any shape need no compiling."""
    true = np.arange(logits.shape[-1]) == labels[..., None]
    return np.where(true, -np.inf, logits).max(-1) - np.where(true, logits, -np.inf).max(-1)
