"""The peers' side of the benchmark. They lack RLFE, so it is written here as a PyTorch user would write it."""

import argparse
import copy
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

from benchmarks import torch_zoo
from benchmarks.speed import STEPS, seconds
from ntjax.models import weights

EPS, STEP = 8 / 255, 3 / 255
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _load(reference: str, small: bool) -> Any:
    name, _, path = reference.partition("@")
    tensors = weights.read_state_dict(Path(path) if path else weights.download(weights.hub_repository(name)))
    return torch_zoo.normalised(torch_zoo.loaded(name, tensors, small), small).requires_grad_(False).to(DEVICE)


def _tuned(net: Any, compiled: bool) -> Any:
    """bfloat16, channels-last, folded batch norm and, if asked or on a GPU, `torch.compile`."""
    body = fuse(copy.deepcopy(net[1])).requires_grad_(False).to(torch.bfloat16, memory_format=torch.channels_last)

    def run(x: Any) -> Any:
        return body(net[0](x).to(torch.bfloat16, memory_format=torch.channels_last)).float()

    return (
        torch.compile(run, mode="reduce-overhead" if DEVICE == "cuda" else None)
        if compiled or DEVICE == "cuda"
        else run
    )


def _margins(nets: list[Any], x: Any, labels: Any, reduce: Any = torch.amax) -> Any:
    """Signed so that all are positive on success. The first network is the attacked one."""
    logits, index = torch.stack([net(x) for net in nets]), labels.expand(len(nets), -1)[..., None]
    margins = reduce(logits.scatter(2, index, -torch.inf), 2) - logits.gather(2, index)[..., 0]
    return torch.cat([margins[:1], -margins[1:]])


def _rlfe(nets: list[Any], clean: Any, labels: Any, steps: int = 10, early: bool = False) -> Any:
    x, live = clean.clone(), torch.arange(len(clean), device=DEVICE)
    for _ in range(steps):
        point = x[live].requires_grad_()
        margins = _margins(nets, point, labels[live], torch.logsumexp)
        going: Any = margins.amin(0) < 1 if early else ...
        if early and not going.any():
            break
        (gradient,) = torch.autograd.grad(margins.sum(), point)
        live, moved = live[going], (point.detach() + STEP * gradient.sign())[going]
        x[live] = torch.clamp(moved, clean[live] - EPS, clean[live] + EPS).clamp(0, 1)
    return x


def _verified(nets: list[Any], judges: list[Any], batches: list[Any], early: bool) -> tuple[float, int, int]:
    """Attack, round to uint8, and judge the clean and final images in float32, as ntjax does."""
    if DEVICE == "cuda":
        _rlfe(nets, batches[0][0], batches[0][1], early=early)  # Compiles.
    began, joint, eligible = time.perf_counter(), 0, 0
    for clean, labels in batches:
        examples = (_rlfe(nets, clean, labels, early=early) * 255).round() / 255
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            before, after = (_margins(judges, x, labels) for x in (clean, examples))
        right = (before[0] < 0) & (before[1:] > 0).all(0)
        joint, eligible = joint + int((right & (after > 0).all(0)).sum()), eligible + int(right.sum())
    return time.perf_counter() - began, joint, eligible


def _attack_call(peer: str, net: Any) -> Any:
    if peer == "torchattacks":
        import torchattacks

        return torchattacks.BIM(net, EPS, STEP, STEPS)
    if peer == "foolbox":
        import foolbox

        attack = foolbox.attacks.LinfBasicIterativeAttack(abs_stepsize=STEP, steps=STEPS)
        return functools.partial(attack.run, foolbox.PyTorchModel(net, (0, 1)), epsilon=EPS)
    return functools.partial(_rlfe, [net], steps=STEPS)


def _training_step(net: Any, images: Any, labels: Any) -> float:
    net = copy.deepcopy(net).requires_grad_().train()
    optimiser = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True)

    def step() -> float:
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return seconds(step)


def measure(images: np.ndarray, labels: np.ndarray, arguments: argparse.Namespace) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    peer, judges = arguments.only, [_load(model, images.shape[1] < 64) for model in arguments.models]
    nets = [_tuned(net, arguments.compile) for net in judges] if peer == "pytorch_tuned" else judges
    x, y = (
        torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2).contiguous() / 255,
        torch.tensor(labels, device=DEVICE).long(),
    )
    batches = list(zip(x.split(arguments.batch), y.split(arguments.batch), strict=True))

    def step(net: Any) -> float:
        call = _attack_call(peer, net)
        return seconds(lambda: [call(*batch).cpu() for batch in batches[:2]]) / STEPS / 2

    figures: dict[str, Any] = {} if peer == "pytorch" else {"step": list(map(step, nets))}
    if peer.startswith("pytorch"):
        ways = {"ten steps": False, "stopping early": True}
        figures["verified"] = {way: _verified(nets, judges, batches, early) for way, early in ways.items()}
    if peer == "pytorch" and "train" not in arguments.skip:
        figures["train"] = [_training_step(net, *batches[0]) for net in nets]
    return figures | ({"device_mb": torch.cuda.max_memory_allocated() >> 20} if DEVICE == "cuda" else {})
