import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from ntjax.attacks import BIM, L2, LINF, AdaptiveRLFE, diverse, reversed_ensemble, smoothed
from ntjax.attacks.adaptive import balanced_move
from tests import toys

PIECES = {
    "plain": ({}, lambda direction: direction),
    "pgd": ({"random_start": True}, lambda direction: direction),
    "mi": ({"momentum": 1.0}, lambda direction: direction),
    "ni": ({"momentum": 1.0, "nesterov": True}, lambda direction: direction),
    "di": ({}, lambda direction: diverse(direction, 0.5, 0.75)),
    "ti": ({}, lambda direction: smoothed(direction, 3)),
}


@pytest.mark.parametrize("piece", PIECES)
def test_each_piece_composes_with_rlfe_under_jit_and_vmap_and_traces_once(piece):
    keywords, transform = PIECES[piece]
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(bim, objective, states, labels):
        return jax.vmap(lambda state, label: bim.step(transform(objective.direction(label)), state)[0])(states, labels)

    for seed, eps in ((0, 8 / 255), (2, 4 / 255)):
        objective, bim = (
            reversed_ensemble([toys.network(seed)], [toys.network(seed + 1)]),
            BIM(eps, eps / 4, **keywords),
        )
        pixels, labels = toys.images(objective.models[0])
        states = jax.vmap(bim.init)(pixels / np.float32(255), jax.random.split(jax.random.key(0), len(pixels)))
        first = jax.tree.map(lambda x: x[0], states)
        for _ in range(6):
            states = step(bim, objective, states, labels)
            first, _ = bim.step(transform(objective.direction(labels[0])), first)
        np.testing.assert_allclose(states.image[0], first.image, atol=1e-6)
        assert (jax.vmap(objective)(states.image, labels) > jax.vmap(objective)(states.clean, labels)).all()


@settings(max_examples=30)
@given(
    st.sampled_from([LINF, L2]),
    st.floats(1 / 255, 0.9),
    st.sampled_from([1e-30, 1, 0, np.nan, np.inf]),
    st.integers(0, 99),
)
def test_saved_pixels_stay_within_the_budget_whatever_the_gradient(norm, eps, scale, seed):
    bim, clean = BIM(eps, 0.7 * eps, norm, random_start=True), toys.images(toys.linear(0), 1, seed)[0][0]
    state = bim.init(clean / np.float32(255), jax.random.key(seed))
    for _ in range(3):
        state, _ = bim.step(lambda image, key: (scale * jax.random.normal(key, image.shape), 0), state)
    assert np.isfinite(state.image).all()
    assert norm.size(np.float32(bim.pixels(state)) - clean) <= eps * 255 + 1e-3
    assert state.stalled == (not 0 < scale < np.inf)


@pytest.mark.parametrize("models", [2, 3])
def test_the_balanced_move_comes_close_to_the_linear_program(models, rng):
    gradients = np.float32(
        rng.normal(size=(models, 192)) + np.float32([2, -2, -2])[:models, None] * rng.normal(size=192)
    )
    margins, size = np.float32([-3, 2, 1][:models]), 0.02
    bim, image = BIM(0.1, size), jnp.full(toys.SHAPE, 0.5)
    moved = balanced_move(bim, bim.init(image, jax.random.key(0)), image, margins, gradients.reshape(-1, *toys.SHAPE))
    bounds = [(-size, size)] * 192 + [(None, None)]
    best = -linprog([0] * 192 + [-1], np.c_[-gradients, np.ones(models)], margins, bounds=bounds).fun
    assert best - 0.4 < (margins + gradients @ np.ravel(moved.image - image)).min() <= best + 1e-4


def test_adaptive_rlfe_runs_under_the_callers_jit_and_scan():
    attack = AdaptiveRLFE(BIM(32 / 255, 8 / 255), reversed_ensemble([toys.network(0)], [toys.network(1)]))
    pixels, labels = toys.images(toys.network(1))

    @jax.jit
    @jax.vmap
    def run(image, label, key):
        return jax.lax.fori_loop(0, 20, lambda _, state: attack.step(state), attack.init(image, label, key)).best

    found = run(pixels / np.float32(255), labels, jax.random.split(jax.random.key(0), len(pixels))) / 255
    assert (toys.network(0)(found).argmax(1) != labels).all()
    assert (toys.network(1)(found).argmax(1) == labels).all()
