"""Input diversity and translation smoothing: each takes a direction and returns a direction.

An image or a vector may be a stack of them, which are all treated alike.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ntjax.attacks.bim import Direction


def _resample(images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.einsum("ih,jw,...hwc->...ijc", rows, columns, images, precision="highest")


def _shrinking(key: jax.Array, side: int, draw: jax.Array, smallest: float) -> jax.Array:
    """The matrix that shrinks one axis bilinearly, and places it at random between zeros."""
    low = max(int(side * smallest), 1)
    size = low + jnp.floor(draw * (side - low))
    position = jnp.arange(side) - jnp.floor(jax.random.uniform(key) * (side - size))
    source = jnp.clip((position + 0.5) * side / size - 0.5, 0, side - 1)
    weights = jnp.maximum(1 - jnp.abs(source[:, None] - jnp.arange(side)), 0)
    return weights * ((position >= 0) & (position < size))[:, None]


def _views(key: jax.Array, sides: tuple[int, ...], probability: float, smallest: float) -> tuple[list, jax.Array]:
    """A random view's matrix for each axis, and a key for the wrapped direction."""
    draws, inner, *keys = jax.random.split(key, 4)
    chance, size = jax.random.uniform(draws, (2,))
    return [
        jnp.where(chance < probability, _shrinking(key, side, size, smallest), jnp.eye(side))
        for key, side in zip(keys, sides, strict=True)
    ], inner


def diverse(direction: Direction, probability: float = 0.5, smallest: float = 0.9) -> Direction:
    """DI-FGSM (Xie et al., 2019): with some probability, take the gradient through a random shrink and pad."""

    def through_view(image: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        (rows, columns), key = _views(key, image.shape[-3:-1], probability, smallest)
        vector, seen = direction(_resample(image, rows, columns), key)
        return _resample(vector, rows.T, columns.T), seen

    return through_view


def smoothed(direction: Direction, size: int = 15) -> Direction:
    """TI-FGSM (Dong et al., 2019): blur the gradient with a Gaussian that spans three deviations each way."""
    kernel = np.exp(-0.5 * np.linspace(-3, 3, size) ** 2)

    def blur(side: int) -> jax.Array:
        """The matrix that blurs one axis."""
        diagonals = [weight * np.eye(side, k=i - size // 2) for i, weight in enumerate(kernel / kernel.sum())]
        return jnp.asarray(np.sum(diagonals, 0), jnp.float32)

    def blurred(image: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        vector, seen = direction(image, key)
        return _resample(vector, *map(blur, image.shape[-3:-1])), seen

    return blurred


@dataclasses.dataclass(frozen=True)
class Transforms:
    """`diverse` with this probability and then `smoothed` with this size. Zero leaves either out."""

    diversity: float
    smoothing: int

    def __call__(self, direction: Direction) -> Direction:
        direction = diverse(direction, self.diversity) if self.diversity else direction
        return smoothed(direction, self.smoothing) if self.smoothing else direction
