import numpy as np
import pytest

from ntjax import UsageError
from ntjax.blackbox import Oracle

PIXELS = np.uint8(np.arange(5 * 12).reshape(5, 2, 2, 3))


def test_it_batches_counts_and_enforces_both_caps():
    sizes = []
    oracle = Oracle(lambda p: (sizes.append(len(p)), p.mean((1, 2)))[1], queries=2, setup_queries=6, batch_size=2)
    np.testing.assert_array_equal(oracle.ask(PIXELS, [0, 0, 1, 2, 3]), PIXELS.mean((1, 2)))
    oracle.ask_setup(PIXELS)
    with pytest.raises(UsageError, match="cap of 2 queries"):
        oracle.ask(PIXELS[:2], [1, 0])
    with pytest.raises(UsageError, match="cap of 6 set-up"):
        oracle.ask_setup(PIXELS[:2])
    assert (sizes, dict(oracle.spent), oracle.setup_spent) == ([2, 2, 1] * 2, {0: 2, 1: 1, 2: 1, 3: 1}, 5)


def test_it_takes_only_uint8_and_hides_scores_from_label_access():
    oracle = Oracle(lambda pixels: pixels.mean((1, 2)), "labels")
    with pytest.raises(UsageError, match="uint8"):
        oracle.ask(PIXELS / 255, range(5))
    assert oracle.ask(PIXELS, range(5)).tolist() == [2] * 5
