"""Ways to compute one convolution, each the fastest for some shapes.

Each way has two halves. `lay_out` rearranges an HWIO kernel, once for a frozen network. `run` applies the result.
All pad as PyTorch does, and all are built from linear JAX operations, so every kind of derivative works.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ntjax.models.products import matmul

Grid = list[list[jax.Array]]
Run = Callable[[jax.Array, Any], jax.Array]


class Convolution(NamedTuple):
    lay_out: Callable[[jax.Array], Any]
    run: Run


def to_blocks(x: jax.Array) -> jax.Array:
    """View (N, H, W, C) as 2x2 blocks: (N, H/2, 2, W/2, 2, C)."""
    n, height, width, channels = x.shape
    return x.reshape(n, height // 2, 2, width // 2, 2, channels)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Any) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def direct(size: int, stride: int) -> Convolution:
    return Convolution(lambda kernel: kernel, lambda x, kernel: _convolve(x, kernel, stride, [(size // 2,) * 2] * 2))


def pointwise(stride: int) -> Convolution:
    """A 1x1 convolution is a matrix product."""
    return Convolution(
        lambda kernel: kernel[0, 0], lambda x, matrix: matmul(x if stride == 1 else to_blocks(x)[:, :, 0, :, 0], matrix)
    )


def whole_map(side: int) -> Convolution:
    """On a map of up to 2x2, every output of a 3x3 convolution sees every input: one dense product."""

    def lay_out(kernel: jax.Array) -> jax.Array:
        rows, columns = np.divmod(np.arange(side * side), side)
        taps = kernel[rows[:, None] - rows + 1, columns[:, None] - columns + 1]
        return taps.transpose(0, 2, 1, 3).reshape(side * side * kernel.shape[2], -1)

    return Convolution(lay_out, lambda x, matrix: matmul(x.reshape(len(x), -1), matrix).reshape(*x.shape[:3], -1))


def over_blocks(size: int, multiple: int) -> Convolution:
    """A stride-2 convolution as a stride-1 one over 2x2 blocks, with channels padded to a `multiple`."""
    half = (size + 1) // 2

    def stack(x: jax.Array) -> jax.Array:
        x = to_blocks(x).transpose(0, 1, 3, 2, 4, 5).reshape(len(x), x.shape[1] // 2, x.shape[2] // 2, -1)
        return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -x.shape[-1] % multiple)))

    def lay_out(kernel: jax.Array) -> jax.Array:
        even = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0)))
        return stack(even.transpose(3, 0, 1, 2)).transpose(1, 2, 3, 0)

    return Convolution(lay_out, lambda x, kernel: _convolve(stack(x), kernel, 1, [(half // 2, half // 2 - 1)] * 2))


def _pair_kernel(kernel: jax.Array) -> jax.Array:
    padded = jnp.pad(kernel, ((0, 0), (2, 2), (0, 0), (0, 0)))
    return jnp.concatenate([padded[:, 1:], padded[:, :-1]], -1).reshape(3, 3, 2 * kernel.shape[2], -1)


def _in_pairs(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _convolve(x.reshape(*x.shape[:2], -1, kernel.shape[2]), kernel, 1, "SAME").reshape(*x.shape[:3], -1)


# A 3x3 convolution that takes two pixels of a row as one, because XLA's CPU kernels are slow on few channels.
in_pairs = Convolution(_pair_kernel, _in_pairs)


def _tiles(x: jax.Array) -> Grid:
    """The 4x4 neighbourhood of every 2x2 block, as a grid of 16 half-sized maps."""
    _, height, width, _ = x.shape
    rows, columns = (height + 1) // 2, (width + 1) // 2
    blocks = to_blocks(jnp.pad(x, ((0, 0), (1, 1 + height % 2), (1, 1 + width % 2), (0, 0))))
    return [
        [blocks[:, i // 2 : i // 2 + rows, i % 2, j // 2 : j // 2 + columns, j % 2] for j in range(4)] for i in range(4)
    ]


def _taps(kernel: jax.Array) -> Grid:
    return [list(row) for row in kernel]


def _tap_by_tap(x: jax.Array, taps: Grid) -> jax.Array:
    tiles = _tiles(x)
    return functools.reduce(jnp.add, (matmul(tiles[i][j], taps[i][j]) for i in range(3) for j in range(3)))


# A 3x3 stride-2 convolution as nine matrix products, whose backward pass multiplies no inserted zeros.
tap_by_tap = Convolution(_taps, _tap_by_tap)


def _on_both_axes(transform: Callable[..., list[jax.Array]], grid: Grid) -> Grid:
    for _ in range(2):
        grid = [transform(*column) for column in zip(*grid, strict=True)]
    return grid


def _block_kernels(kernel: jax.Array) -> Grid:
    return _on_both_axes(lambda a, b, c: [a, (a + b + c) / 2, (a - b + c) / 2, c], _taps(kernel))


@functools.partial(jax.jit, static_argnums=2)
def _winograd_blocks(x: jax.Array, matrices: Grid, axis: int = 0) -> jax.Array:
    n, height, width, _ = x.shape
    tiles = _on_both_axes(lambda a, b, c, d: [a - c, b + c, c - b, b - d], _tiles(x))
    products = jax.tree.map(functools.partial(matmul, axis=axis), tiles, matrices)
    corners = _on_both_axes(lambda a, b, c, d: [a + b + c, b - c - d], products)
    out = jnp.stack([jnp.stack(row, 3) for row in corners], 2)
    return out.reshape(n, 2 * out.shape[1], 2 * out.shape[3], -1)[:, :height, :width]


def _row_kernels(kernel: jax.Array) -> list[jax.Array]:
    a, b, c = jnp.split(kernel, 3)
    return [a / 4, (a + b + c) / -6, (a - b + c) / -6, (a + 2 * b + 4 * c) / 24, (a - 2 * b + 4 * c) / 24, c]


@functools.partial(jax.jit, static_argnums=2)
def _winograd_rows(x: jax.Array, kernels: list[jax.Array], order: int = 1) -> jax.Array:
    """An `order` of -1 turns the kernel upside down."""
    n, height, width, channels = x.shape
    count = -(-height // 4)
    fours = jnp.pad(x, ((0, 0), (1, 4 * count + 3 - height), (0, 0), (0, 0))).reshape(n, -1, 4, width, channels)
    a, b, c, d, e, f = (fours[:, i // 4 : i // 4 + count, i % 4] for i in range(6)[::order])
    even, odd, near, far = e - 4 * c, d - 4 * b, e - c, 2 * (d - b)
    mixed = 4 * a - 5 * c + e, even + odd, even - odd, near + far, near - far, 4 * b - 5 * d + f
    a, b, c, d, e, f = (_convolve(rows, kernel, 1, "SAME") for rows, kernel in zip(mixed, kernels, strict=True))
    out = [a + (b + c) + (d + e), (b - c) + 2 * (d - e), (b + c) + 4 * (d + e), (b - c) + 8 * (d - e) + f]
    return jnp.stack(out[::order], 2).reshape(n, 4 * count, width, -1)[:, :height]


def _with_backward(run: Run, backward: Run) -> Run:
    """A convolution's backward pass is the same algorithm with the kernel turned round, at twice the speed of what
    JAX would derive. Stating the tangent as its transpose gives reverse mode exactly that, and keeps forward mode."""
    function = jax.custom_jvp(lambda x, kernel: run(x, kernel))

    def jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (dx, dkernel) = primals, tangents
        out, parts = function(x, kernel), []
        if not isinstance(dx, SymbolicZero):
            parts += jax.linear_transpose(lambda y: backward(y, kernel), out)(dx)
        if not isinstance(jax.tree.leaves(dkernel)[0], SymbolicZero):
            parts.append(run(x, dkernel))
        return out, functools.reduce(jnp.add, parts)

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _blocks_backward(y: jax.Array, matrices: Grid) -> jax.Array:
    return _winograd_blocks(y, [[matrices[i][j] for j in (3, 1, 2, 0)] for i in (3, 1, 2, 0)], 1)


def _rows_backward(y: jax.Array, kernels: list[jax.Array]) -> jax.Array:
    return _winograd_rows(y, [jnp.flip(kernel, 1).mT for kernel in kernels], -1)


# Winograd's F(2x2, 3x3): 16 matrix products for each 2x2 block of outputs, where the direct way takes 36.
winograd_blocks = Convolution(_block_kernels, _with_backward(_winograd_blocks, _blocks_backward))
# His F(4, 3) down the height: 6 convolutions of one row for each 4 rows, where the direct way takes 12. It moves less
# memory than the blocks do.
winograd_rows = Convolution(_row_kernels, _with_backward(_winograd_rows, _rows_backward))


def fastest(shape: tuple[int, ...], features: int, size: int, stride: int, backend: str) -> Convolution:
    """Choose the way to convolve an input of this NHWC shape."""
    _, height, width, channels = shape
    on_cpu = backend == "cpu"
    if stride == 2 and (height % 2 or width % 2):
        return direct(size, stride)
    if size == 1:
        return pointwise(stride)
    if size == 7:
        return over_blocks(size, 1 if on_cpu else 16)
    if stride == 2 and on_cpu:
        return tap_by_tap if channels >= 64 else over_blocks(size, 1)
    if stride == 2:
        return direct(size, stride)
    if height == width <= 2:
        return whole_map(height)
    if on_cpu and channels * features <= 256 and width % 2 == 0:
        return in_pairs
    if on_cpu and min(channels, features) >= (128 if height > 4 else 256):
        return winograd_blocks
    if on_cpu and min(channels, features) >= 32 and min(height, width) >= 16:
        return winograd_rows
    return direct(size, stride)
