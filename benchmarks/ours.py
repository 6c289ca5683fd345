"""ntjax's side of the benchmark."""

import argparse
import functools
from typing import Any

import jax
import numpy as np

import ntjax
from benchmarks.speed import STEPS, seconds
from ntjax import search
from ntjax.attacks import BIM, cross_entropy, reversed_ensemble
from ntjax.batching import Batcher
from ntjax.models.zoo import Architecture
from ntjax.training import loop, supervised


def _step(model: ntjax.Classifier, task: search.Task) -> float:
    run = functools.partial(
        search.fixed_steps, task, BIM(8 / 255, 3 / 255), reversed_ensemble([model], (), cross_entropy)
    )
    return seconds(lambda: run(STEPS)) / STEPS / 2


def _training_step(name: str, images: np.ndarray, labels: np.ndarray) -> float:
    side = images.shape[1]
    architecture = Architecture(name, side, 10 if side < 64 else 1000, side < 64)
    state = loop.place(supervised.initial_state(architecture, supervised.Recipe(augment=False), 1000, None))
    batch = loop.place([(images, labels)])

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(loop.train_step(state, batch, 0, loop.batch_sharding()))

    return seconds(step)


def measure(images: np.ndarray, labels: np.ndarray, arguments: argparse.Namespace) -> dict[str, Any]:
    models, size = [ntjax.load_model(model, arguments.data) for model in arguments.models], arguments.batch
    task = search.Task(images, labels, search.image_keys(0, np.arange(len(images))), Batcher(size))
    figures: dict[str, Any] = {"step": [_step(model, task.take(np.arange(2 * size))) for model in models]}
    results = []

    def attack() -> None:
        results.append(
            ntjax.attack(images, labels, attacked=models[0], protected=models[1:], controls=False, batch_size=size)
        )

    taken = seconds(attack, repeats=1)
    figures["verified"] = {"adaptive_rlfe": (taken, results[-1].summary["joint"], results[-1].summary["eligible"])}
    if "train" not in arguments.skip:
        figures["train"] = [_training_step(m.partition("@")[0], images[:size], labels[:size]) for m in arguments.models]
    if memory := jax.local_devices()[0].memory_stats():
        figures["device_mb"] = memory["peak_bytes_in_use"] >> 20
    return figures
