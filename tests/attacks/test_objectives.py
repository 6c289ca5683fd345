import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from ntjax import UsageError
from ntjax.attacks import BIM, cross_entropy, margin, margin_loss, reversed_ensemble
from tests import toys


def test_losses_match_their_formulas():
    logits = np.float32([1, 3, -2, 0.5])
    assert margin(logits, 1) == -2
    assert margin_loss(logits, 1) == pytest.approx(logsumexp([1, -2, 0.5]) - 3)
    assert cross_entropy(logits, 1) == pytest.approx(-np.log(softmax(logits)[1]), rel=1e-5)


def test_eq_2_matches_its_closed_form_on_linear_models(rng):
    models, lambdas, signs, label = [toys.linear(i) for i in range(4)], [0.5, 2, 1, 3], [1, 1, -1, -1], 2
    image = rng.random(toys.SHAPE, np.float32)
    value, gradient = 0, 0
    for model, weight, sign in zip(models, lambdas, signs, strict=True):
        logits = (image.ravel() - 0.5) @ model.weights
        wrong = np.delete(np.arange(toys.CLASSES), label)
        value += sign * weight * (logsumexp(logits[wrong]) - logits[label])
        gradient += sign * weight * (model.weights[:, wrong] @ softmax(logits[wrong]) - model.weights[:, label])
    objective = reversed_ensemble(models[:2], models[2:], lambdas=lambdas)
    assert objective(image, label) == pytest.approx(value, rel=1e-4)
    np.testing.assert_allclose(jax.grad(objective)(image, label).ravel(), gradient, atol=1e-4)
    np.testing.assert_allclose(objective.direction(label)(image, None)[0].ravel(), gradient, atol=1e-4)
    bim = BIM(8 / 255, 3 / 255)
    state, _ = bim.step(objective.direction(label), bim.init(image, jax.random.key(0)))
    np.testing.assert_allclose(
        state.image.ravel(), np.clip(image.ravel() + 3 / 255 * np.sign(gradient), 0, 1), atol=1e-6
    )


def test_a_wrong_number_of_lambdas_is_refused():
    with pytest.raises(UsageError, match="Give 2 lambdas"):
        reversed_ensemble([toys.linear(0)], [toys.linear(1)], lambdas=[1])
