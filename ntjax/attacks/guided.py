"""Guided search: adaptive RLFE's step on what the queries so far say about the remote models' margins.

    m, ∇m   = the belief's mean and gradient at the iterate           (see `belief`)
    g_i     = slope_i · ∇(local margin) + ∇(Gaussian process)_i + r   (r is random)
    x      ← balanced_move(x, m, g), and then query x

The local model's gradient holds the image where the remote boundaries lie. The Gaussian process parts the attacked
models from the protected. The random direction r, which the local model's early layers respond to, keeps the queries
informative. A path that stops gaining is left for one towards another class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ntjax.attacks.adaptive import balanced_move, improves
from ntjax.attacks.belief import Belief, Point, Prior
from ntjax.attacks.bim import BIM, State, select, to_pixels, usable
from ntjax.attacks.goals import Goal
from ntjax.attacks.losses import logit_scale, soft_margin
from ntjax.attacks.objectives import loss_gradient
from ntjax.attacks.transforms import Transforms
from ntjax.models.classifier import Classifier

_RIVALS = 9  # The classes that paths head for: the runners-up on the clean image.
_LEAST_VIEWED_SIDE = 128
_PER_MODEL = (-1, 1, 1, 1)  # The shape in which one number for each model multiplies their gradients.


class Path(struct.PyTreeNode):
    """One attempt, from the clean image towards one class."""

    image: jax.Array
    iterate: jax.Array  # `image` as uint8.
    logits: jax.Array  # The local models' on the iterate.
    belief: Belief
    target: jax.Array  # A class, or -1 for any wrong one.
    number: jax.Array  # How many paths came before.
    steps: jax.Array
    last_gain: jax.Array  # The worst remote margin at the last clear gain.
    queries_since_gain: jax.Array


class GuidedState(struct.PyTreeNode):
    bim: State
    label: jax.Array
    path: Path
    clean_logits: jax.Array  # The local models'.
    remote_scale: jax.Array  # Each remote model's unit of margin.
    best: jax.Array  # The best query that leaves the protected models right, or else the clean pixels.
    best_margin: jax.Array
    has_queried: jax.Array


class _Linearisation(NamedTuple):
    margins: jax.Array  # The remote models' signed margins, as believed.
    gradients: jax.Array
    local_gradients: jax.Array  # The part of those that the local models explain.


def _margin_towards(logits: jax.Array, label_and_target: jax.Array) -> jax.Array:
    label, target = label_and_target
    return jnp.where(target < 0, soft_margin(logits, label), logits[target] - logits[label])


def _local_margins(logits: jax.Array, label: jax.Array, target: jax.Array) -> jax.Array:
    return jax.vmap(_margin_towards, (0, None))(logits, jnp.stack([label, target]))


def _early_directions(model: Classifier, image: jax.Array, clean: jax.Array, key: jax.Array) -> jax.Array:
    """The gradients of a random mix of the model's early channels, and of their distance from the clean image's.

    The second transfers better than a margin's gradient. A model that exposes no channels mixes its logits, and has
    no second.
    """
    early = model.fast().replace(apply=model.features or model.apply)
    activations, pull_back = jax.vjp(lambda image: early(image[None]), image)
    (random,) = pull_back(jnp.broadcast_to(jax.random.normal(key, activations.shape[-1:]), activations.shape))
    away = pull_back(activations - early(clean[None]))[0] if model.features else jnp.zeros_like(image)
    return jax.vmap(usable)(jnp.stack([random, away]))[0]


def _view(side: int) -> Transforms:
    """A random shrink and a blur, of 7 px at 224. Without them, a photograph's gradient fools only the local model."""
    return Transforms(1.0, 2 * (side // 64) + 1) if side >= _LEAST_VIEWED_SIDE else Transforms(0.0, 0)


class Guided(struct.PyTreeNode):
    """The search, on one example. `observe` takes the remote models' scores or labels.

    Attributes:
        local: One model that guides for all the remote ones, or a stand-in for each.
        goal: Of the remote models.
        exploration: The random direction's weight: the change in margin that it is credited with over the budget.
        departure: The weight of the way out from the clean image's early features, beside the margin's gradient.
        patience: Queries without a clear gain, after which a path is left.
        stride: How many times larger a path's first step is.
        confidence: The worst remote margin at which an example is finished.
        first_path: The number of the path to start on. Path 0 heads for any wrong class, and the rest for one each.
    """

    bim: BIM
    local: tuple[Classifier, ...]
    goal: Goal
    prior: Prior = Prior()
    exploration: float = 1.5
    departure: float = 0.7
    patience: int = 12
    stride: float = 2.0
    confidence: float = 1e-3
    first_path: int = 0
    labels_only: bool = struct.field(pytree_node=False, default=False)

    def with_stand_ins(self, models: Sequence[Classifier]) -> "Guided":
        """With a stand-in for each remote model, whose margins are trusted more than one assist model's."""
        return self.replace(
            bim=self.bim.replace(step_size=1.6 * self.bim.step_size, momentum=0.8),
            local=tuple(model.fast() for model in models),
            prior=Prior(slope=0.9, offset_spread=4.0, spread=3.0),
            exploration=0.7,
            departure=0.0,
        )

    def init(self, image: jax.Array, label: jax.Array, key: jax.Array) -> GuidedState:
        logits = self._local_logits(to_pixels(image))
        path = self._new_path(image, label, logits, jnp.int32(self.first_path))
        no_scale, no_margin, not_yet = jnp.zeros_like(self.goal.signs), jnp.float32(-jnp.inf), jnp.bool_(False)
        return GuidedState(self.bim.init(image, key), label, path, logits, no_scale, path.iterate, no_margin, not_yet)

    def step(self, state: GuidedState) -> GuidedState:
        """Move to the next query. The move is made twice, the second time knowing how far from linear it is."""
        linear = self._linearise(state)
        trial = self._move(state, linear)
        return self._move(state, self._corrected(state, linear, trial))

    def query(self, state: GuidedState) -> jax.Array:
        return state.path.iterate

    def observe(self, state: GuidedState, answers: jax.Array) -> GuidedState:
        scale, path = state.remote_scale, state.path
        margins = self.goal.margins(answers, state.label).astype(jnp.float32)
        if not self.labels_only:
            scale = jnp.where(scale > 0, scale, logit_scale(answers))
            margins /= scale
        better = improves(self.goal, margins, state.best_margin)
        best, best_margin = select(better, (path.iterate, margins.min()), (state.best, state.best_margin))
        # A clear gain closes a fifth of the way to zero or, beyond zero, adds a twentieth.
        gained = margins.min() > jnp.where(path.last_gain < 0, 0.8, 1.05) * path.last_gain
        path = path.replace(
            belief=path.belief.observe(self.prior, self._point(state), self.goal.signs * margins, self.labels_only),
            last_gain=jnp.where(gained, margins.min(), path.last_gain),
            queries_since_gain=jnp.where(gained, 0, path.queries_since_gain + 1),
        )
        next_path = self._new_path(state.bim.clean, state.label, state.clean_logits, path.number + 1)
        path = select(path.queries_since_gain >= self.patience, next_path, path)
        return state.replace(
            path=path, remote_scale=scale, best=best, best_margin=best_margin, has_queried=jnp.bool_(True)
        )

    def finished(self, state: GuidedState) -> jax.Array:
        return state.best_margin > self.confidence

    def pixels(self, state: GuidedState) -> jax.Array:
        """The best query. Before the first, the iterate."""
        return jnp.where(state.has_queried, state.best, state.path.iterate)

    def bim_state(self, state: GuidedState) -> State:
        return state.bim

    def _local_logits(self, pixels: jax.Array) -> jax.Array:
        return jnp.concatenate([model.fast()(pixels[None] / 255) for model in self.local])

    def _new_path(self, clean: jax.Array, label: jax.Array, logits: jax.Array, number: jax.Array) -> Path:
        count = min(_RIVALS, logits.shape[1] - 1)
        rivals = jax.lax.top_k(logits[0].at[label].set(-jnp.inf), count)[1]
        target = jnp.where(number == 0, -1, rivals[number % count])
        margins = _local_margins(logits, label, target) / logit_scale(logits)
        belief = Belief.empty(jnp.broadcast_to(margins, self.goal.signs.shape), clean.size)
        zero = jnp.int32(0)
        return Path(clean, to_pixels(clean), logits, belief, target, number, zero, jnp.float32(-jnp.inf), zero)

    def _budget_length(self, state: GuidedState) -> jax.Array:
        """The Euclidean length of a perturbation that uses the whole budget."""
        ones = jnp.ones_like(state.bim.clean)
        return self.bim.eps * ones.size**0.5 / self.bim.norm.size(ones)

    def _point(self, state: GuidedState) -> Point:
        """The iterate, as the belief sees it."""
        margins = _local_margins(state.path.logits, state.label, state.path.target) / logit_scale(state.clean_logits)
        delta = (state.path.iterate / 255 - state.bim.clean).ravel() / self._budget_length(state)
        return Point(delta, margins - state.path.belief.clean)

    def _believed(self, state: GuidedState) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The signed remote margins, and their derivatives by the local margins and by the perturbation."""
        means, slopes, by_delta = state.path.belief.predict(self.prior, self._point(state))
        signs = self.goal.signs
        return signs * means, signs * jnp.maximum(slopes, self.prior.slope / 4), signs[:, None] * by_delta

    def _directions(self, state: GuidedState) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The local margins' gradients and the two `_early_directions`, all through the same `_view`."""
        classes = jnp.stack([state.label, state.path.target])

        def directions(image_and_clean: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            image, clean = image_and_clean
            gradients = [loss_gradient(model, _margin_towards, image, classes)[0] for model in self.local]
            return jnp.stack([*gradients, *_early_directions(self.local[0], image, clean, key)]), jnp.zeros(())

        image, key = self.bim.lookahead(state.bim, state.path.iterate / 255)
        vectors, _ = _view(min(image.shape[:2]))(directions)(jnp.stack([image, state.bim.clean]), key)
        return vectors[:-2], vectors[-2], vectors[-1]

    def _linearise(self, state: GuidedState) -> _Linearisation:
        gradients, random, away = self._directions(state)
        away = away / jnp.maximum(jnp.abs(away).mean(), 1e-30) * jnp.abs(gradients).mean()
        gradients = (gradients + self.departure * away) / jnp.hypot(1, self.departure * away.any())
        random *= self.exploration / jnp.maximum(self.bim.eps * jnp.sum(random * self.bim.norm.steepest(random)), 1e-30)

        margins, slopes, by_delta = self._believed(state)
        local = slopes.reshape(_PER_MODEL) * gradients / logit_scale(state.clean_logits).reshape(_PER_MODEL)
        if self.labels_only:
            # A label tells most on the model's own boundary. While success is out of reach, lean to each in turn.
            others = jnp.arange(len(margins)) != state.path.belief.count % len(margins)
            margins += others * 0.5 * jnp.maximum(-margins.sum(), 0)
        learnt = by_delta.reshape(local.shape) / self._budget_length(state)
        return _Linearisation(margins, usable(local)[0] + learnt + random, local)

    def _move(self, state: GuidedState, linear: _Linearisation) -> GuidedState:
        path, stalled = state.path, state.bim.stalled | jax.vmap(usable)(linear.local_gradients)[1].any()
        bim = self.bim.replace(step_size=self.bim.step_size * jnp.where(path.steps == 0, self.stride, 1))
        start = state.bim.replace(image=path.image, stalled=stalled)
        moved = balanced_move(bim, start, path.iterate / 255, linear.margins, linear.gradients)
        iterate = bim.pixels(moved)
        path = path.replace(
            image=moved.image, iterate=iterate, logits=self._local_logits(iterate), steps=path.steps + 1
        )
        return state.replace(bim=moved, path=path)

    def _corrected(self, state: GuidedState, linear: _Linearisation, trial: GuidedState) -> _Linearisation:
        """Add to the margins what the local models' gradients failed to predict of the trial move."""
        change = trial.path.iterate / 255 - state.path.iterate / 255
        predicted = jnp.sum(usable(linear.local_gradients)[0] * change, (1, 2, 3))
        _, slopes, _ = self._believed(state)
        actual = slopes * (self._point(trial).margin_change - self._point(state).margin_change)
        return linear._replace(margins=linear.margins + actual - predicted)
