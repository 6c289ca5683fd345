"""Data sets of arrays, and the checks on arrays that users bring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ntjax.data.classes import Classes, named
from ntjax.data.dataset import MAX_SIDE, Batch, Dataset, chunks
from ntjax.errors import UsageError, require
from ntjax.storage import digest

_ROUNDING_NOISE = 1e-3  # under half a grey level, so it rounds to 0 or 255


@dataclass(frozen=True)
class Arrays:
    images: Any  # has a shape, and gives uint8 NHWC for an array of indices
    labels: np.ndarray
    classes: Classes
    prefix: str = ""

    def read(self, indices: np.ndarray) -> Batch:
        labels, numbers = self.labels[indices], indices.tolist()
        names = list(map(self.classes.output_name, labels.tolist(), numbers))
        return Batch(self.images[indices], labels, indices, [f"{self.prefix}{i}" for i in numbers], names, [])

    def read_labels(self, indices: np.ndarray) -> np.ndarray:
        return self.labels[indices]

    def fingerprint(self, indices: np.ndarray) -> str:
        return digest(self.labels[indices], [digest(self.images[chunk]) for chunk in chunks(indices)])

    def dataset(self, name: str, labelled: bool = True) -> Dataset:
        indices = np.arange(len(self.labels), dtype=np.int64)
        return Dataset(name, self.images.shape[1:], self.classes.names, labelled, self, indices)


def from_arrays(images: Any, labels: Any = None, class_names: Sequence[str] = ()) -> Dataset:
    """Wrap NHWC images or one HWC image, as integers in 0 to 255 or floats in [0, 1].

    NumPy, JAX and PyTorch arrays and lists are accepted. Labels are class indices or one-hot rows.

    >>> from_arrays(np.full((8, 8, 3), 0.2), 1, ["cat", "dog"]).read([0]).names
    ['dog/0.png']
    """
    pixels, classes = _pixels(_numbers(images, "images")), named(class_names)
    if labels is None:
        return Arrays(pixels, np.full(len(pixels), -1, np.int32), classes).dataset("arrays", labelled=False)
    labels = _labels(_numbers(labels, "labels"), len(pixels))
    if classes.names:
        check_labels(labels, len(classes.names))
    return Arrays(pixels, labels, classes).dataset("arrays")


def check_labels(labels: np.ndarray, num_classes: int) -> None:
    """Refuse labels outside 0 to `num_classes - 1`. Unlabelled data, where every label is -1, passes."""
    labels = np.asarray(labels)
    wrong = labels[(labels < 0) | (labels >= num_classes)]
    if wrong.size and not (labels == -1).all():
        raise UsageError(
            f"The label {wrong[0]} is out of range for {num_classes} classes. "
            f"Use labels 0 to {num_classes - 1}, and data with the models' classes."
        )


def _numbers(value: Any, what: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, perhaps on a GPU, in bfloat16 or with a gradient
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "iub" else array.astype(np.promote_types(array.dtype, np.float32))
    except (ValueError, TypeError) as error:
        raise UsageError(f"The {what} do not form one array. Pass numbers, with one shape for all.") from error


def _pixels(images: np.ndarray) -> np.ndarray:
    require(images.size, "There are no images. Pass at least one.")
    require(images.dtype.kind in "iuf", f"The images have type {images.dtype}. Pass uint8, or floats in [0, 1].")
    shape, images = images.shape, images[None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        hint = " Move the channels of NCHW to the last axis." if images.ndim == 4 and images.shape[1] in (1, 3) else ""
        raise UsageError(f"The images have shape {shape}, but must be NHWC with 1 or 3 channels.{hint}")
    require(max(images.shape[1:3]) <= MAX_SIDE, f"The images have shape {shape}. Resize them to {MAX_SIDE} px or less.")
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    if images.dtype.kind != "f":
        require(low >= 0 and high <= 255, f"The images range from {low} to {high}. Integers must be in 0 to 255.")
        return images.astype(np.uint8)
    require(
        not np.isnan(low),
        f"The images contain NaN, and otherwise range from {np.fmin.reduce(images, None):g} to "
        f"{np.fmax.reduce(images, None):g}. Pass finite floats in [0, 1].",
    )
    require(
        low >= -_ROUNDING_NOISE and high <= 1 + _ROUNDING_NOISE,
        f"The images range from {low:g} to {high:g}, but floats must be in [0, 1]. "
        + ("Divide them by 255." if low >= 0 and high > 8 else "Leave normalisation to the models."),
    )
    return np.rint(images * 255).astype(np.uint8)


def _labels(labels: np.ndarray, count: int) -> np.ndarray:
    require(labels.dtype.kind in "iubf", "The labels are not numbers. Pass class indices, and names in class_names.")
    shape = labels.shape
    if count == 1 and labels.ndim < 2:
        labels = labels.reshape(1, -1)
    require(
        labels.ndim in (1, 2) and len(labels) == count and labels.size,
        f"The labels have shape {shape}, for {count} images. Pass one label per image.",
    )
    if labels.size > count:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        require(one_hot, f"The labels have shape {shape} but are not one-hot. Pass one class index per image.")
        labels = labels.argmax(1)
    whole = np.abs(labels.astype(float)).max() < 2**31 and not (labels % 1).any()
    require(whole, "The labels are not 32-bit whole numbers. Pass one class index per image.")
    return labels.reshape(count).astype(np.int32)
