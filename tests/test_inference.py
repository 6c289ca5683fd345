import jax.numpy as jnp
import numpy as np
import pytest

import ntjax
from ntjax import inference
from ntjax.batching import Batcher
from tests import toys


def _in_own_type(weights, images):
    return images.reshape(len(images), -1).astype(weights.dtype) @ weights


@pytest.mark.parametrize("scale", [1, 1e5], ids=["close calls", "overflow"])
def test_the_top_class_is_float32s_where_float16_gets_it_wrong(scale, rng):
    weights = scale * rng.normal(size=(192, 4)).astype("f")
    weights[:, 1] = weights[:, 0] * (1 + 1e-4 * rng.normal(size=192))
    model = ntjax.Classifier(_in_own_type, jnp.asarray(weights), fast_weights=jnp.bfloat16(weights))
    pixels = rng.integers(0, 256, (500, *toys.SHAPE), np.uint8)
    exact = inference.score(Batcher(64), model.with_weights(model.weights), pixels).argmax(1)
    half = model.with_weights(jnp.float16(model.weights))(pixels / np.float32(255)).argmax(1)
    assert (half != exact).sum() > 10
    np.testing.assert_array_equal(inference.score(Batcher(64), model, pixels).argmax(1), exact)


def test_float16s_error_on_trained_networks_is_well_inside_the_close_calls(demo):
    for name in ("resnet14_narrow", "densenet21_narrow"):
        model = toys.in_bfloat16(name, "gpu")
        exact = toys.predict(model, demo.images)
        errors = np.ptp(inference.score(Batcher(32), model, demo.images) - exact, axis=1) / exact.std(1)
        assert 0 < errors.max() < inference.CLOSE / 3


def test_a_cpus_bfloat16_products_never_reach_the_scores(demo):
    model = toys.in_bfloat16("resnet14_narrow", "cpu")
    exact = inference.score(Batcher(32), model.with_weights(model.weights), demo.images)
    np.testing.assert_array_equal(inference.score(Batcher(32), model, demo.images), exact)
