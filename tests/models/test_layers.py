import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ntjax
from ntjax.attacks import margin_loss
from ntjax.models import convolutions, layers


def assert_same_with_derivatives(function, reference, *inputs):
    """In value, in forward mode and in reverse mode."""

    def everything(f):
        out, tangent = jax.jvp(f, inputs, tuple(jnp.cos(x) for x in inputs))
        return out, tangent, *jax.vjp(f, *inputs)[1](jnp.sin(jnp.arange(out.size).reshape(out.shape) * 1.0))

    for ours, expected in zip(jax.jit(lambda: everything(function))(), everything(reference), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("height", "width", "channels", "size", "stride"),
    [(4, 6, 128, 3, 1), (7, 5, 128, 3, 1), (2, 2, 8, 3, 1), (1, 1, 8, 3, 1), (4, 6, 8, 3, 2), (5, 5, 8, 3, 2)]
    + [(8, 10, 3, 7, 2), (4, 4, 8, 1, 2), (3, 3, 8, 1, 1)],
)
def test_every_way_to_convolve_equals_the_direct_one(height, width, channels, size, stride, backend, rng):
    x, kernel = (rng.normal(size=s).astype("f") for s in ((2, height, width, channels), (size, size, channels, 130)))
    way = convolutions.fastest(x.shape, 130, size, stride, backend)
    assert_same_with_derivatives(
        lambda x, k: way.run(x, way.lay_out(k)), convolutions.direct(size, stride).run, x, kernel
    )


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("side", [6, 7])
def test_max_pool_equals_flaxs(size, side, rng):
    padding = [(size - 2, size - 2)] * 2
    x = rng.normal(size=(2, side, side, 3)).astype("f")
    assert_same_with_derivatives(
        lambda x: layers.max_pool(x, size), lambda x: nn.max_pool(x, (size, size), (2, 2), padding), x
    )


@pytest.mark.parametrize("name", ["resnet14_narrow", "vgg11_narrow", "densenet21_narrow"])
def test_trained_networks_are_accurate_and_keep_their_gradients_in_bfloat16(name, demo):
    model = ntjax.load_model(name, "demo", "bfloat16")
    assert {leaf.dtype for leaf in jax.tree.leaves(model.fast().weights)} == {jnp.dtype("bfloat16")}
    gradient = jax.jit(jax.grad(lambda x, model: jax.vmap(margin_loss)(model(x), demo.labels).sum()))
    exact, fast = (gradient(demo.images / np.float32(255), m).ravel() for m in (model, model.fast()))
    assert exact @ fast / np.linalg.norm(exact) / np.linalg.norm(fast) > 0.95
    rows = ntjax.score(ntjax.data.load("demo"), models=[model])
    assert np.mean([row["monitored margin"] < 0 for row in rows]) >= 0.8
