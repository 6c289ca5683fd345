"""A data set is a source of images and a selection of them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ntjax.errors import require
from ntjax.storage import digest

MAX_SIDE = 1024

Shape = tuple[int, int, int]


class Batch(NamedTuple):
    images: np.ndarray  # uint8 (n, H, W, C)
    labels: np.ndarray  # int32 (n,); -1 where the data has no labels
    indices: np.ndarray  # int64 (n,); positions in the whole set, whatever was selected from it
    sources: list[str]  # what to show the user
    names: list[str]  # unique relative POSIX paths for the output PNGs
    skipped: list[tuple[str, str]]  # (source, reason) of the unreadable images, which the other fields leave out


class Source(Protocol):
    """Random access to a whole set, by arrays of indices."""

    def read(self, indices: np.ndarray) -> Batch: ...

    def read_labels(self, indices: np.ndarray) -> np.ndarray: ...

    def fingerprint(self, indices: np.ndarray) -> str: ...


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images of one shape, which are read only when asked for."""

    name: str
    shape: Shape
    class_names: tuple[str, ...]  # display names by label; () if unknown
    labelled: bool
    source: Source = field(repr=False)
    indices: np.ndarray = field(repr=False)

    def __post_init__(self) -> None:
        height, width, _ = self.shape
        require(
            min(height, width) > 0 and max(height, width) <= MAX_SIDE,
            f"The images are {height}x{width}, but a side must be 1 to {MAX_SIDE}. Resize them, or set data.size.",
        )

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, positions: ArrayLike) -> Batch:
        return self.source.read(self._select(positions))

    def take(self, positions: ArrayLike) -> "Dataset":
        return replace(self, indices=self._select(positions))

    def fingerprint(self) -> str:
        """A hash that changes with the selection and with any selected image or label."""
        return digest(self.shape, self.indices, self.source.fingerprint(self.indices))

    def _select(self, positions: ArrayLike) -> np.ndarray:
        return self.indices[np.asarray(positions, np.int64).reshape(-1)]


def chunks(indices: np.ndarray, size: int = 256) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
