"""Adaptive RLFE: Eq. 2, with each example's λs chosen at each step so that its worst margin rises most.

The best step for the worst of several linearised margins is a linear program. Its dual solution is a set of λs, and
the step is then BIM's on Eq. 2. Where the models differ, the λs go to whichever is furthest from its goal. Where
they are nearly the same, the gradients almost cancel, and the step widens the gap while centring it on zero.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ntjax.attacks.bim import BIM, Direction, State, bisect, usable
from ntjax.attacks.losses import logit_scale, soft_margin
from ntjax.attacks.objectives import Objective, mix

Transform = Callable[[Direction], Direction]


class AdaptiveState(struct.PyTreeNode):
    inner: State
    label: jax.Array
    pixels: jax.Array  # The iterate as uint8. The models only ever see these.
    scale: jax.Array  # Each model's unit of margin, from its logits on the first iterate.
    margins: jax.Array  # Signed and in that unit, as last observed.
    best: jax.Array  # The best pixels that leave the protected models right, or else the clean ones.
    score: jax.Array  # Their worst margin.


def balanced_move(bim: BIM, state: State, at: jax.Array, margins: jax.Array, gradients: jax.Array) -> State:
    """BIM's move along the mix of gradients that leaves the worst margin highest, linearised around `at`."""
    count = len(margins)

    def outcome(lambdas: jax.Array) -> jax.Array:
        change = bim.move(state, mix(lambdas, gradients)).image - at
        return margins + jnp.stack([jnp.sum(gradient * change) for gradient in gradients])

    def rebalance(_: int, lambdas: jax.Array) -> jax.Array:
        """Shift weight from the best-off model that has some to the worst-off, until the two come out level."""
        after = outcome(lambdas)
        giver = jnp.argmax(jnp.where(lambdas > 1e-3, after, -jnp.inf))
        shift = jax.nn.one_hot(jnp.argmin(after), count) - jax.nn.one_hot(giver, count)
        reach = shift * lambdas[giver]
        return lambdas + reach * bisect(lambda t: jnp.sum(outcome(lambdas + t * reach) * shift) > 0, 11)

    rounds = count if count > 2 else count - 1
    lambdas = jax.lax.fori_loop(0, rounds, rebalance, jax.nn.one_hot(jnp.argmin(margins), count))
    return bim.move(state, mix(lambdas, gradients))


class AdaptiveRLFE(struct.PyTreeNode):
    """The default method, on one example. `state.best` holds its answer.

    Attributes:
        bim: The budget and the first step's size.
        objective: The models. Its λs scale their margins, so a model with 10 is held at a tenth of the others'.
        decay, smallest: Each step is `decay` times the last, down to `smallest` times the first.
        goal: The worst margin at which an example is finished. It decays too, as close models cannot reach it.
        transform: Applied to the models' gradients, such as `diverse` or `smoothed`.
    """

    bim: BIM
    objective: Objective
    decay: float = 0.93
    smallest: float = 0.08
    goal: float = 0.5
    transform: Transform | None = struct.field(pytree_node=False, default=None)

    def init(self, image: jax.Array, label: jax.Array, key: jax.Array) -> AdaptiveState:
        inner, zeros = self.bim.init(image, key), jnp.zeros_like(self.objective.signs)
        clean = jnp.round(image * 255).astype(jnp.uint8)
        return AdaptiveState(inner, label, self.bim.pixels(inner), zeros, zeros, clean, jnp.float32(-jnp.inf))

    def step(self, state: AdaptiveState, observed: bool = False) -> AdaptiveState:
        """Observe the iterate and move on. Pass `observed` if `observe` has been given truer logits for it."""
        objective = self.objective.replace(loss=soft_margin)

        def direction(image: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
            return objective.gradients(image, state.label)

        rule = self.weightless()
        gradients, logits = (self.transform(direction) if self.transform else direction)(*rule._look(state))
        return rule._move(state if observed else rule.observe(state, logits), gradients)

    def weightless(self) -> Self:
        return self.replace(objective=self.objective.weightless(), transform=None)

    @jax.jit
    def observe(self, state: AdaptiveState, logits: jax.Array) -> AdaptiveState:
        """Take in every model's logits on `state.pixels`, and keep those pixels if they are the best so far."""
        scale = jnp.where(state.scale > 0, state.scale, logit_scale(logits))
        margins = self.objective.lambdas * self.objective.margins(logits, state.label) / scale
        better = (margins[self.objective.attacked :] > 0).all() & (margins.min() > state.score)
        best, score = jnp.where(better, state.pixels, state.best), jnp.where(better, margins.min(), state.score)
        return state.replace(scale=scale, margins=margins, best=best, score=score)

    @jax.jit
    def finished(self, state: AdaptiveState) -> jax.Array:
        return state.score > self.goal * jnp.maximum(self.decay**state.inner.count, 0.02)

    @jax.jit
    def doubt(self, state: AdaptiveState, rewind: bool) -> AdaptiveState:
        """Forget the best pixels, so that only confirmed ones count. With `rewind`, go back to them first."""
        back = rewind & (state.score > 0)
        return state.replace(
            inner=state.inner.replace(image=jnp.where(back, state.best / 255, state.inner.image)),
            pixels=jnp.where(back, state.best, state.pixels),
            best=jnp.round(state.inner.clean * 255).astype(jnp.uint8),
            score=jnp.full_like(state.score, -jnp.inf),
        )

    def _shrunk(self, state: AdaptiveState) -> BIM:
        shrink = jnp.maximum(self.decay**state.inner.count, self.smallest)
        return self.bim.replace(step_size=self.bim.step_size * shrink)

    @jax.jit
    def _look(self, state: AdaptiveState) -> tuple[jax.Array, jax.Array]:
        return self._shrunk(state).look(state.inner, state.pixels / 255)

    @jax.jit
    def _move(self, state: AdaptiveState, gradients: jax.Array) -> AdaptiveState:
        gradients, stalled = jax.vmap(usable)(gradients)
        gradients *= (self.objective.signs * self.objective.lambdas / state.scale)[:, None, None, None]
        inner = state.inner.replace(stalled=state.inner.stalled | stalled.any())
        inner = balanced_move(self._shrunk(state), inner, state.pixels / 255, state.margins, gradients)
        return state.replace(inner=inner, pixels=self.bim.pixels(inner))
