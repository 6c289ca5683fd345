"""All that a black-box method sees of a remote model."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ntjax.errors import choose, require
from ntjax.search import Scorer


class Oracle:
    """Counts and caps the queries to a function from uint8 images to scores or labels.

    >>> oracle = Oracle(lambda pixels: pixels.mean((1, 2)), "labels", queries=2)
    >>> oracle.ask(np.uint8([[[[0, 9, 0]]]]), images=[7]).tolist(), oracle.spent[7]
    ([1], 1)

    Attributes:
        spent: Queries so far, for each image that they were about.
        setup_spent: Set-up queries so far.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        access: str = "scores",
        queries: int = 100,
        setup_queries: int = 0,
        batch_size: int = 256,
    ) -> None:
        self._function, self._batch_size = function, batch_size
        self.access, self.queries, self.setup_queries = choose("access", access, ACCESS), queries, setup_queries
        self.spent: collections.Counter[int] = collections.Counter()
        self.setup_spent = 0

    def ask(self, pixels: np.ndarray, images: Sequence[int] | np.ndarray) -> np.ndarray:
        """Answer one query for each of `images`, the numbers of the images that the pixels were made from."""
        require(len(pixels) == len(images), "Each query must name the image that it is about.")
        asked = collections.Counter(map(int, images))
        within = all(self.spent[image] + count <= self.queries for image, count in asked.items())
        self._admit(pixels, within, f"{self.queries} queries for an image")
        self.spent.update(asked)
        return self._answer(pixels)

    def ask_setup(self, pixels: np.ndarray) -> np.ndarray:
        self._admit(
            pixels, self.setup_spent + len(pixels) <= self.setup_queries, f"{self.setup_queries} set-up queries"
        )
        self.setup_spent += len(pixels)
        return self._answer(pixels)

    def about(self, images: np.ndarray) -> Scorer:
        """`ask`, for a task whose rows are these images."""
        return lambda pixels, rows: self.ask(pixels, images[rows])

    def _admit(self, pixels: np.ndarray, within: bool, cap: str) -> None:
        require(pixels.dtype == np.uint8 and pixels.ndim == 4, "An oracle takes only NHWC batches of uint8 images.")
        require(within, f"That is past the cap of {cap}.")

    def _answer(self, pixels: np.ndarray) -> np.ndarray:
        starts = range(0, len(pixels), self._batch_size)
        out = np.concatenate([self._function(pixels[start : start + self._batch_size]) for start in starts])
        require(out.ndim == 2 or self.access == "labels", "This model gives only labels. Set access to labels.")
        return out.argmax(1).astype(np.int32) if out.ndim == 2 and self.access == "labels" else out


ACCESS = ("scores", "labels")
