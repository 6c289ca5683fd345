"""Users' own models as `Classifier`s. Each keeps its own layout, normalisation and input size."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ntjax.classifier import Apply, Classifier
from ntjax.errors import UsageError, choose, import_extra, require
from ntjax.models.zoo import resize
from ntjax.storage import digest

LABEL_LOGIT = 10  # A model that gives only a label has this logit for it, and zero for the others.


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A model's function with its pre- and post-processing. Every `from_*` function takes these as keywords.

    Attributes:
        layout: `NHWC` or `NCHW`.
        mean, std: Per channel, of images in [0, 1].
        size: The side that images are resized to, if they differ.
        probabilities: Declares that the model returns probabilities, whose logarithms then serve as logits.
    """

    function: Apply
    layout: str = "NHWC"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    size: int | None = None
    probabilities: bool = False
    fingerprint: str = ""  # Of the weights that `function` holds itself.

    def __post_init__(self) -> None:
        choose("layout", self.layout, ("NHWC", "NCHW"))
        for name in ("mean", "std"):  # Hashable, as `jit` needs.
            object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))

    def __call__(self, weights: Any, images: Any) -> Any:
        x = (resize(images, self.size) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        out = self.function(weights, x.transpose(0, 3, 1, 2) if self.layout == "NCHW" else x)
        if not self.probabilities:
            return out
        xp = np if isinstance(out, np.ndarray) else jnp
        return xp.log(xp.maximum(out, 1e-37))


def square_side(height: object, width: object) -> int | None:
    """The `size` for a model with this input. One that is free or not square gets the images as they are."""
    return height if isinstance(height, int) and height == width else None


@dataclasses.dataclass(frozen=True)
class _Weightless:
    function: Callable[[Any], Any]

    def __call__(self, _: None, images: Any) -> Any:
        return self.function(images)


def from_function(function: Callable[..., Any], weights: Any = None, **processing: Any) -> Classifier:
    """A JAX function: `function(weights, images)`, or `function(images)` if there are no weights."""
    return Classifier(Adapted(_Weightless(function) if weights is None else function, **processing), weights)


def from_flax(module: nn.Module, variables: Any, call: dict[str, Any] | None = None, **processing: Any) -> Classifier:
    """A Linen module. `call` holds its other arguments, such as `{"train": False}`."""
    return from_function(functools.partial(module.apply, **(call or {})), variables, **processing)


def from_predictor(function: Callable[[np.ndarray], Any], num_classes: int = 0, **processing: Any) -> Classifier:
    """A function from a float32 NumPy batch to scores, or to labels of `num_classes` classes. It has no gradients."""

    def apply(_: None, images: np.ndarray) -> np.ndarray:
        out = np.asarray(function(np.ascontiguousarray(images)))
        if out.ndim == 1 and out.dtype.kind in "iu":
            require(((out >= 0) & (out < num_classes)).all(), f"A model's label is not below {num_classes=}.")
            return (out[:, None] == np.arange(num_classes)).astype(np.float32) * LABEL_LOGIT
        return out.astype(np.float32)

    return Classifier(Adapted(apply, **processing), differentiable=False)


def _logits(output: Any) -> Any:
    """A module's logits, which may come first in a tuple, or under their name as in transformers."""
    if isinstance(output, Mapping):
        return output[choose("model output", "logits", output)]
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)


def _torch_function(module: Any) -> Callable[[None, jax.Array], jax.Array]:
    torch = import_extra("torch", "torch")
    like = next(module.parameters(), torch.zeros(()))

    def on_host(x: np.ndarray, cotangent: np.ndarray | None = None) -> np.ndarray:
        """The logits, or the input gradient. Under `vmap` the arguments have extra leading axes."""
        with torch.inference_mode(False), torch.set_grad_enabled(cotangent is not None):
            inputs = torch.tensor(np.asarray(x).reshape(-1, *x.shape[-3:])).to(like).requires_grad_()
            out = _logits(module(inputs.clone()))  # The module may change its input in place.
            if cotangent is None:
                return out.detach().float().cpu().numpy().reshape(*x.shape[:-3], -1)
            if not out.requires_grad:
                return np.zeros(x.shape, np.float32)
            (gradient,) = torch.autograd.grad(out, inputs, torch.tensor(np.asarray(cotangent)).to(out).view_as(out))
            return gradient.float().cpu().numpy().reshape(x.shape)

    def call(shape: tuple[int, ...], *arguments: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.pure_callback(on_host, result, *arguments, vmap_method="broadcast_all")

    num_classes = functools.cache(lambda shape: on_host(np.zeros((1, *shape), np.float32)).shape[-1])
    logits = jax.custom_vjp(lambda x: call((len(x), num_classes(x.shape[1:])), x))
    logits.defvjp(lambda x: (logits(x), x), lambda x, cotangent: (call(x.shape, x, cotangent),))
    return lambda _, x: logits(x)


def from_torch(module: Any, **processing: Any) -> Classifier:
    """A PyTorch module, with gradients unless it is quantised.

    A copy is put in inference mode. A timm model brings its own preprocessing.
    """
    torch = import_extra("torch", "torch")
    with torch.inference_mode(False):  # Tensors made in that mode can take no part in gradients.
        module = copy.deepcopy(module).eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    defaults: dict[str, Any] = {"layout": "NCHW"}
    if config := getattr(module, "pretrained_cfg", None):
        # The config describes the pretrained weights, even where a transformer was built for another size.
        size = getattr(getattr(module, "patch_embed", None), "img_size", None) or config["input_size"]
        defaults |= {"mean": config["mean"], "std": config["std"], "size": square_side(*size[-2:])}
    tensors = list(filter(torch.is_tensor, jax.tree.leaves(module.state_dict())))
    fingerprint = digest(*(value.detach().dequantize().cpu().numpy() for value in tensors))
    adapted = Adapted(_torch_function(module), **(defaults | processing), fingerprint=fingerprint)
    return Classifier(adapted, differentiable=not any(value.is_quantized for value in tensors))


def from_timm(name: str, **processing: Any) -> Classifier:
    """A pretrained model of timm's, such as `vit_tiny_patch16_224`."""
    timm = import_extra("timm", "timm")
    choose("timm model", name.split(".")[0], timm.list_models())
    try:
        return from_torch(timm.create_model(name, pretrained=True), **processing)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Could not load timm/{name}: {str(error).splitlines()[0]}") from error


def adjusted(model: Classifier, **processing: Any) -> Classifier:
    """The same model with other pre- or post-processing."""
    apply = model.apply if isinstance(model.apply, Adapted) else Adapted(model.apply)
    return dataclasses.replace(model, apply=dataclasses.replace(apply, **processing))


def as_classifier(model: Any, needs_gradients: bool, num_classes: int = 0) -> Classifier:
    """Adapt a model that takes images in [0, 1] as they are. A bare function is traced only if gradients are needed."""
    match model:
        case Classifier():
            return model
        case (nn.Module() as module, variables):
            return from_flax(module, variables)
        case (function, weights) if callable(function):
            return from_function(function, weights)
        case nn.Module():
            raise UsageError("A Flax module needs its variables. Pass ntjax.from_flax(module, variables).")
    if hasattr(model, "state_dict"):
        return from_torch(model)
    require(callable(model), f"A {type(model).__name__} is not a model. See ntjax.from_function and its kin.")
    return from_function(model) if needs_gradients else from_predictor(model, num_classes)
