"""Between PyTorch-style state dicts and the zoo's variables."""

import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util

from ntjax.errors import UsageError, import_extra, require
from ntjax.models.zoo import Architecture, Variables

StateDict = dict[str, np.ndarray]

# Each architecture's ImageNet weights: timm's copy of torchvision's, and its revision.
HUB = {
    "resnet18": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet34": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "resnet50": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "densenet121": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "vgg16": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    **dict.fromkeys(("vgg11", "vgg19", "vgg11_bn", "vgg16_bn", "vgg19_bn"), "main"),
}

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_RENAMES = (
    (r"^((module|_orig_mod|model)\.)+", ""),
    (r"(norm|conv)\.([12])\.", r"\1\2."),  # torchvision's DenseNet files.
    (r"^pre_logits\.fc1", "classifier.0"),  # timm's VGG head.
    (r"^pre_logits\.fc2", "classifier.3"),
    (r"^head\.fc", "classifier.6"),
)


def hub_repository(architecture: str) -> str:
    require(architecture in HUB, f"{architecture} has no ImageNet weights. Give yours as {architecture}@PATH.")
    return f"timm/{architecture}.tv_in1k"


def download(repository: str) -> Path:
    import huggingface_hub

    revision = {hub_repository(name): revision for name, revision in HUB.items()}.get(repository, "main")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors", revision=revision))
    except Exception as error:  # The hub's own errors, its HTTP client's and the disk's.
        hint = "Check the name and the connection, or give the weights as ARCH@PATH."
        raise UsageError(f"Could not download {repository} ({type(error).__name__}). {hint}") from error


def _read_pickle(path: Path) -> StateDict:
    torch = import_extra("torch", "torch")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and would run code when loaded. Save model.state_dict()."
        ) from error
    require(isinstance(tensors, Mapping), f"{path} holds no state dict. Save model.state_dict().")
    for key in ("state_dict", "model_state_dict", "model", "net"):
        tensors = tensors[key] if isinstance(tensors.get(key), Mapping) else tensors
    return {name: value.detach().float().numpy() for name, value in tensors.items() if torch.is_tensor(value)}


def read_state_dict(path: Path) -> StateDict:
    """Read a `.safetensors` file, or else a PyTorch file, under torchvision's names."""
    import safetensors.numpy

    require(path.is_file(), f"There is no weight file at {path}.")
    try:
        tensors = safetensors.numpy.load_file(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or not a safetensors file: {error}") from error
    for pattern, replacement in _RENAMES:
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    return {name: value for name, value in tensors.items() if not name.endswith("num_batches_tracked")}


def _torch_name(path: tuple[str, ...]) -> str:
    return f"{path[-2]}.{_LEAVES[path[-1]]}"


def infer_architecture(name: str, tensors: StateDict, size: int) -> Architecture:
    """The form of `name` that has these weights: its class count, and `size` unless its stem or head says otherwise."""
    heads = [tensors[key] for key in ("fc.bias", "classifier.6.bias", "classifier.bias") if key in tensors]
    large = "classifier.6.bias" in tensors or any(value.shape[1:] == (3, 7, 7) for value in tensors.values())
    if large != (size >= 64) or name.startswith("vgg"):
        size = 224 if large else 32
    return Architecture(name, size, len(heads[0]) if heads else 10, small=not large)


def from_state_dict(architecture: Architecture, tensors: StateDict) -> Variables:
    shapes = traverse_util.flatten_dict(architecture.shapes())
    wanted = set(map(_torch_name, shapes))
    faults = [
        f"{len(names)} {kind} tensors ({', '.join(sorted(names)[:3])})"
        for kind, names in (("missing", wanted - set(tensors)), ("extra", set(tensors) - wanted))
        if names
    ]
    require(not faults, f"The weights are not {architecture.name}'s: {' and '.join(faults)}.")

    def convert(path: tuple[str, ...]) -> np.ndarray:
        name, shape = _torch_name(path), shapes[path].shape
        value = tensors[name].astype(np.float32, copy=False)
        value = value.transpose(2, 3, 1, 0) if len(shape) == value.ndim == 4 else value
        value = value.reshape(len(value), -1).T if len(shape) == 2 else value
        require(
            value.shape == shape, f"{name} has shape {tensors[name].shape}, which does not fit {architecture.name}."
        )
        return value

    return traverse_util.unflatten_dict({path: convert(path) for path in shapes})


def to_state_dict(variables: Variables) -> StateDict:
    """The variables under torchvision's names and layouts."""
    return {
        _torch_name(path): np.ascontiguousarray(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T)
        for path, value in traverse_util.flatten_dict(jax.device_get(variables)).items()
    }
