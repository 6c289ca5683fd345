"""Stand-ins: copies of the assist model, each fitted to one remote model's answers."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers, muon

from ntjax import device
from ntjax.attacks import cross_entropy
from ntjax.data import from_arrays
from ntjax.engine.search import Search
from ntjax.errors import require
from ntjax.models.classifier import Apply, Classifier
from ntjax.models.zoo import Architecture, Variables
from ntjax.runs.setup import Answered, Setup, join
from ntjax.training import loop

EPOCHS = 2, 1, 1, 4  # In each round.
BATCH_SIZE = 256
RATE_ON_SCORES, RATE_ON_LABELS = 2e-2, 5e-3  # At that batch size. A noisier gradient takes a lower rate.


def _as_matrices(params: Any) -> Any:
    """How Muon is to read each kernel, whose outputs are on its last axis. Vectors get None, and so go to Adam."""
    return jax.tree.map(lambda w: MuonDimensionNumbers(tuple(range(w.ndim - 1)), -1) if w.ndim > 1 else None, params)


# In a few epochs, Muon fits the answers more closely than Adam does.
_MUON = muon(
    loop.UNIT_RATE,
    ns_steps=3,
    preconditioning="aol",
    beta=0.9,
    adam_b2=0.99,
    muon_weight_dimension_numbers=_as_matrices,
    consistent_rms=1.0,
)


@dataclasses.dataclass(frozen=True)
class _Unfrozen:
    """A zoo network as a function of its own variables. Batch norm keeps its stored statistics."""

    architecture: Architecture
    precision: str
    device: device.Device  # Freezing reads it, so each device needs its own compiled step.

    def __call__(self, variables: Variables, inputs: jax.Array) -> Any:
        fixed = jax.lax.stop_gradient(variables) | {"params": variables["params"]}
        return self.architecture.classifier(fixed, self.precision).fast().from_inputs(inputs)


class _Trainable(NamedTuple):
    """The assist model in the form in which it is trained, and the way from such weights to a model to attack."""

    model: Classifier
    to_attack: Callable[[Any], Classifier]


def _trainable(assist: Classifier) -> _Trainable:
    """A frozen network's kernels are laid out for the device, and are no longer convolutions once trained freely."""
    require(jax.tree.leaves(assist.weights), "setup_queries fits the assist model's JAX weights, and it has none.")
    if not assist.traits.read_again:
        return _Trainable(assist, assist.with_weights)
    (architecture, variables), precision = assist.traits.read_again(), assist.traits.precision
    return _Trainable(
        Classifier(_Unfrozen(architecture, precision, device.current()), variables, assist.preprocessing),
        lambda variables: architecture.classifier(variables, precision).with_preprocessing(assist.preprocessing),
    )


@dataclasses.dataclass(frozen=True)
class _Imitation:
    """The loss. The "labels" of its batches are rows of the table of answers."""

    model: Classifier  # Without weights.

    def __call__(self, variables: Any, context: Any, images: jax.Array, rows: jax.Array, _: jax.Array) -> Any:
        units, answers = context
        weights = jax.tree.map(lambda w, unit: w * unit, variables["params"], units)
        logits, wanted = self.model.with_weights(weights)(images), answers[rows]
        if wanted.ndim == 1:
            return jax.vmap(cross_entropy)(logits, wanted).mean(), {}
        error = logits - wanted
        return optax.huber_loss(error - error.mean(1, keepdims=True), delta=4.0).mean(), {}


def _fit(model: Classifier, setup: Setup, known: Answered, oracle: int, epochs: int) -> Classifier:
    pixels, answers, name = known.pixels, known.answers[:, oracle], f"model-{oracle}-after-{len(known.pixels)}"
    # Each tensor is trained in units of its own size, so that one rate suits any network.
    weights = jax.device_get(model.weights)
    units = jax.tree.map(lambda w: np.float32(np.sqrt(np.mean(w * w)) + 1e-6), weights)
    params = jax.tree.map(np.divide, weights, units)
    batch_size = min(max(setup.queries // 48, 16), BATCH_SIZE)  # Few queries still make enough steps.
    steps = max(epochs * len(pixels) // batch_size, 1)
    rate = (RATE_ON_LABELS if answers.ndim == 1 else RATE_ON_SCORES) * (batch_size / BATCH_SIZE) ** 0.5
    loss = _Imitation(model.with_weights(None))
    table = np.resize(answers, (setup.queries, *answers.shape[1:]))  # Of one size, so that the rounds share their code.
    state = loop.create_state(loss, {"params": params}, _MUON, rate, steps, (units, table))
    data = from_arrays(pixels, np.arange(len(pixels)))
    state = loop.fit(state, [data], batch_size, setup.seed, f"Fitting {name}", setup.subfolder(name))
    return model.with_weights(jax.device_put(jax.tree.map(np.multiply, state.params, units)))


@dataclasses.dataclass(frozen=True)
class _Mean:
    """A function's mean over several sets of weights."""

    apply: Apply

    def __call__(self, weights: Sequence[Any], inputs: jax.Array) -> Any:
        return sum(self.apply(each, inputs) for each in weights) / len(weights)


def _averaged(fits: Sequence[Classifier]) -> Classifier:
    """An attack on one fit finds that fit's own errors. Those of another round are elsewhere."""
    model = fits[-1].fast().with_weights(tuple(fit.fast().weights for fit in fits))
    assert model.apply
    return model.replace(apply=_Mean(model.apply), features=model.features and _Mean(model.features))


def stand_ins(
    assist: Classifier, setup: Setup, proposing: Callable[[Sequence[Classifier]], Search]
) -> Sequence[Classifier]:
    """One for each oracle: the mean of its last two rounds' fits. Each round queries what the last one's propose."""
    start, to_attack = _trainable(assist)
    trained, previous, models = [start] * len(setup.oracles), list[Classifier](), list[Classifier]()
    rounds: list[Answered] = []
    edges = np.unique(np.linspace(0, setup.queries, len(EPOCHS) + 1).astype(int))
    for (first, stop), epochs in zip(itertools.pairwise(edges), EPOCHS, strict=False):
        rounds.append(setup.ask(first, stop, proposing(models)))
        known = join(rounds)
        trained = [_fit(model, setup, known, oracle, epochs) for oracle, model in enumerate(trained)]
        previous, models = models, [to_attack(model.weights) for model in trained]
    return [_averaged(fits) for fits in zip(previous, models, strict=True)] if previous else models
