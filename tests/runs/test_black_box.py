from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import ntjax
from ntjax import device
from ntjax.attacks import Goal
from ntjax.attacks.square import Square
from ntjax.runs import setup
from ntjax.runs.methods import distillation, tc
from tests import toys

ASSIST, A, P = (toys.network(seed) for seed in range(3))
IMAGES, LABELS = toys.images(ASSIST, 24)
SPARE = toys.images(ASSIST, 200, seed=1)


class Remote:
    def __init__(self, model, labels_only=False):
        self.model, self.labels_only, self.calls = model, labels_only, 0

    def __call__(self, images):
        self.calls += len(images)
        logits = np.concatenate([self.model(image[None]) for image in images])
        return logits.argmax(1) if self.labels_only else logits


def attack(**keywords):
    usual = {"attacked": A, "protected": P, "assist": ASSIST, "eps": 32 / 255, "controls": False, "train_data": SPARE}
    return ntjax.attack(IMAGES, LABELS, **usual | keywords)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_calls_counted_outside_the_oracle_are_the_reported_ones(access):
    models = [Remote(model, access == "labels") for model in (A, P)]
    result = attack(attacked=models[0], protected=models[1], access=access, queries=7, setup_queries=90, controls=True)
    reported, methods = result.summary, result.summary["methods"]
    assert reported["setup_queries"] == 90 and max(row["queries"] for row in result.rows) <= 7
    assert methods["guided"]["total_queries"] == sum(row["queries"] for row in result.rows)
    total = 90 + methods["guided"]["total_queries"] + methods["bim_restarts"]["total_queries"] + reported["judge_calls"]
    assert [model.calls for model in models] == [total, total]


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_guided_search_beats_random_restarts_image_by_image_on_trained_networks(demo, access):
    """Were the two equally good, each image that only one of them solves would be a fair coin's toss."""
    models = {"attacked": demo.densenet, "protected": demo.vgg, "assist": demo.resnet}
    result = ntjax.attack(ntjax.data.load("demo", limit=64), **models, access=access, queries=30)
    restarts = np.array([row["bim_restarts verdict"] == "joint" for row in result.rows])
    wins, losses = (result.joint & ~restarts).sum(), (restarts & ~result.joint).sum()
    assert binomtest(wins, wins + losses, alternative="greater").pvalue < 0.01


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_guided_search_solves_every_image_where_success_is_known_to_be_in_reach(access):
    """The attacked model is the assist model, and the protected one reads only pixels that that one ignores."""
    is_read = np.arange(192)[:, None] < 96
    weights = toys.linear(0).weights
    images, _ = toys.images(toys.linear(0), 24)
    images[:, 4:] = images[:, :4]
    attacked = toys.linear(0).with_weights(weights * is_read)
    protected = attacked.with_weights(np.roll(attacked.weights, 96, 0) * 1.0)
    labels = toys.predict(attacked, images).argmax(1)
    models = {"attacked": toys.in_numpy(attacked), "protected": protected, "assist": attacked}
    result = ntjax.attack(images, labels, **models, eps=64 / 255, access=access, queries=10, controls=False)
    assert result.joint.all()


@pytest.mark.parametrize(("side", "is_fooled"), [(120, False), (128, True)])
def test_on_photographs_guided_search_looks_past_the_fine_grain_that_only_the_assist_model_reads(side, is_fooled):
    """Both models read the brightness. The assist model reads a chequerboard too, which rules its plain gradient."""
    board = np.indices((side, side, 1)).sum(0) % 2 * 2 - 1

    def reading(pattern):
        return lambda x: ((x - 128 / 255) * pattern).mean((1, 2, 3))[:, None] * np.array([0, 50]) + np.array([0.9, 0])

    models = {"attacked": reading(1), "protected": reading(0), "assist": reading(1 + 10 * board)}
    models = {role: ntjax.from_function(model, input="unit") for role, model in models.items()}
    images = np.uint8(np.random.default_rng(0).integers(120, 137, (4, side, side, 3)))
    result = ntjax.attack(images, np.zeros(4, int), **models, queries=1, controls=False)
    assert result.eligible.all() and (result.joint == is_fooled).all()


def test_guided_search_takes_several_models_on_each_side():
    result = attack(attacked=[A, toys.network(3)], protected=[P, toys.network(4)], eps=64 / 255)
    assert result.joint.sum() >= 0.6 * result.eligible.sum() > 3


def test_distilled_stand_ins_raise_the_first_tries_success():
    assert attack(queries=1, setup_queries=3000).joint.sum() >= attack(queries=1).joint.sum() + 4


def test_a_stand_in_is_the_mean_of_its_fits():
    wanted = (toys.predict(A, IMAGES) + toys.predict(P, IMAGES)) / 2
    np.testing.assert_allclose(toys.predict(distillation._averaged([A, P]), IMAGES), wanted, atol=1e-5)


def test_a_zoo_assist_model_is_fitted_in_its_own_weights_whatever_the_devices_layout(demo):
    """A fit to the same answers gives the same network, be it frozen for a CPU or for a GPU."""
    pixels, answers = demo.images[:16], toys.predict(demo.vgg, demo.images[:16])
    known = setup.Answered(np.arange(16), demo.labels[:16], pixels, answers[:, None])

    def fitted():
        model, to_attack = distillation._trainable(ntjax.load_model("resnet14_narrow", "demo", precision="float32"))
        trained = distillation._fit(model, SimpleNamespace(queries=16, seed=0, subfolder=lambda _: None), known, 0, 5)
        chex.assert_trees_all_close(trained.weights["batch_stats"], model.weights["batch_stats"], rtol=1e-6)
        return toys.predict(to_attack(trained.weights), pixels)

    on_cpu = fitted()
    with device.pretending(device.H100):
        np.testing.assert_allclose(fitted(), on_cpu, atol=0.02)
    errors = [(logits - answers).std(1).mean() for logits in (on_cpu, toys.predict(demo.resnet, pixels))]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("hardware", [device.Device("cpu", 2**32, has_bfloat16=True), device.H100])
def test_a_stand_in_learns_in_bfloat16_along_the_float32_gradient(demo, hardware):
    def gradient(precision):
        model, _ = distillation._trainable(ntjax.load_model("resnet14_narrow", "demo", precision=precision))
        by_weights = jax.jit(jax.grad(lambda weights: model.with_weights(weights)(demo.images[:16] / 255).std()))
        return jax.tree.leaves(by_weights(model.weights)["params"])

    with device.pretending(hardware):
        pairs = list(zip(gradient("bfloat16"), gradient("float32"), strict=True))
    assert all(rounded.dtype == np.float32 for rounded, _ in pairs)
    assert 0 < max(np.linalg.norm(rounded - exact) / np.linalg.norm(exact) for rounded, exact in pairs) < 0.2


def test_stored_set_up_answers_are_not_asked_for_again(tmp_path):
    def run():
        result = attack(attacked=(remote := Remote(A)), queries=3, setup_queries=90, workdir=tmp_path)
        return result, remote.calls

    first, calls = run()
    for path in tmp_path.glob("parts/*"):
        path.unlink()
    second, fewer = run()
    assert (calls - fewer, second.summary["setup_queries"]) == (90, 90)
    np.testing.assert_array_equal(first.images, second.images)


def test_set_up_images_never_overlap_the_evaluated_ones():
    evaluated = ntjax.data.from_arrays(IMAGES[::2], LABELS[::2])
    assert sorted(setup.without(ntjax.data.from_arrays(IMAGES, LABELS), evaluated, 99).indices) == list(range(1, 24, 2))


def test_a_perturbation_survives_its_encoding(rng):
    for levels in (1, 8, 32, 127):
        pixels = np.uint8(np.clip(IMAGES + rng.integers(-levels, levels + 1, IMAGES.shape), 0, 255))
        np.testing.assert_array_equal(tc.decode(tc.encode(pixels, IMAGES, levels), IMAGES, levels), pixels)


def _planted(channel):
    """Right on grey, and fooled once the mean of one channel has risen."""
    return lambda x: jnp.stack([-jnp.ones(len(x)), 2000 * (x[..., channel].mean((1, 2)) - 128.3 / 255) - 1], 1)


def _restless(images):
    """An assist model that turns a random start into noise, with each channel leaning as its first pixel does."""
    levels = images * 255 - 128.01
    lean = 1.2 * jnp.sign(levels[:, :1, :1])
    return jnp.stack([jnp.zeros(len(images)), 1e-3 * jnp.abs(levels + lean).mean((1, 2, 3)) - 1], 1)


def planted(**keywords):
    grey = np.full((80, 32, 32, 3), 128, np.uint8)
    grey[:, 1, 1, 2] = np.arange(80)
    models = {"attacked": _planted(0), "protected": _planted(1), "assist": _restless}
    spare = (grey[16:], np.zeros(64, int))
    return ntjax.attack(grey[:16], np.zeros(16, int), method="tc", queries=2, train_data=spare, **models | keywords)


def test_tc_learns_and_steers_where_a_signal_is_planted():
    result = planted(
        setup_queries=600, tc=ntjax.TcOptions("vgg6_narrow", epochs=10, second=1.0, first=0.5, confidence=99)
    )
    (classifier,) = result.summary["classifiers"]
    assert classifier["held_out"]["right"] >= 0.9 * classifier["held_out"]["examples"] > 50
    assert result.summary["methods"]["bim_restarts"]["joint"] <= 10 and result.joint.sum() >= 14
    assert max(row["linf"] for row in result.rows) <= 8 / 255


def test_a_category_with_too_few_examples_gives_the_counts():
    with pytest.raises(ntjax.UsageError, match=r"of class 0 .* have \[\d+, \d+, \d+, \d+\]"):
        planted(setup_queries=12)


def test_square_needs_no_local_model_and_beats_fresh_stripes(demo):
    models = {"attacked": demo.densenet, "protected": demo.vgg}
    result = ntjax.attack(ntjax.data.load("demo", limit=128), **models, method="square", queries=100)
    stripes = np.array([row["stripes verdict"] == "joint" for row in result.rows])
    wins, losses = (result.joint & ~stripes).sum(), (stripes & ~result.joint).sum()
    assert binomtest(wins, wins + losses, alternative="greater").pvalue < 0.01
    assert max(row["queries"] for row in result.rows) == 100 and max(row["linf"] for row in result.rows) <= 8 / 255


def test_square_changes_one_square_at_a_time_and_keeps_only_gains():
    square, image = Square(Goal.of(1, 0), 8 / 255, area=0.25), jnp.full((8, 8, 3), 0.5)
    state = square.observe(square.step(square.init(image, 0, jax.random.PRNGKey(0))), jnp.array([[3.0, 0.0]]))
    assert (state.signs == state.signs[0]).all()
    trial = square.step(state)
    rows, columns = np.nonzero((trial.trial != state.signs).any(-1))
    assert np.ptp(rows) == 3 >= np.ptp(columns)
    np.testing.assert_array_equal(square.observe(trial, jnp.array([[4.0, 0.0]])).signs, state.signs)
    np.testing.assert_array_equal(square.observe(trial, jnp.array([[2.0, 0.0]])).signs, trial.trial)


@pytest.mark.parametrize("assisted", [True, False])
def test_good_shadows_save_queries_and_the_real_models_are_only_asked(assisted, rng):
    def near(model):
        return model.with_weights(jax.tree.map(lambda w: np.float32(w * rng.normal(1, 0.05, w.shape)), model.weights))

    shadows = {"protected_shadows": near(P)} | ({} if assisted else {"attacked_shadows": near(A), "assist": None})
    remote = {"attacked": Remote(A), "protected": Remote(P), "access": "labels", "queries": 3, "method": "guided"}
    result = attack(**remote, **shadows)
    assert result.summary["setting"] == "black_box" and result.joint.sum() > attack(**remote).joint.sum()
    assert assisted or result.joint.sum() == result.eligible.sum()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "square"}, "Leave out assist"),
        ({"method": "square", "assist": None, "access": "labels"}, "needs scores"),
        ({"method": "guided", "assist": None, "protected_shadows": ASSIST}, "shadows for each side"),
        ({"protected_shadows": [toys.network(3), toys.network(4)]}, "one shadow for a side"),
        ({"protected_shadows": toys.network(3), "setup_queries": 10}, "take the place"),
        ({"protected_shadows": toys.network(3), "setup_queries": 10, "method": "tc"}, "no shadows"),
    ],
)
def test_local_models_that_a_method_cannot_use_are_refused(keywords, message):
    with pytest.raises(ntjax.UsageError, match=message):
        attack(**keywords)
