"""Augmentation of one image, on the device."""

import jax
import jax.numpy as jnp


def augment(image: jax.Array, key: jax.Array, cutout: float) -> jax.Array:
    """Shift by up to an eighth, mirror half the time, and grey out a square whose side is `cutout` of the image's."""
    height, width, _ = image.shape
    down, right, mirror, *centre = jax.random.uniform(key, (5,))
    pad = height // 8
    padded = jnp.pad(image, ((pad, pad), (pad, pad), (0, 0)), "reflect")
    image = jax.lax.dynamic_slice(padded, [jnp.int32(u * (2 * pad + 1)) for u in (down, right)] + [0], image.shape)
    image = jnp.where(mirror < 0.5, image[:, ::-1], image)
    rows, columns = (jnp.abs(jnp.arange(n) / n - u) < cutout / 2 for n, u in zip((height, width), centre, strict=True))
    return jnp.where((rows[:, None] & columns)[..., None], 0.5, image)
