"""Matrix products. A bfloat16 matrix applied to float32 activations uses the CPU's bfloat16 instructions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# XLA's CPU backend is only fast from two bfloat16 operands to a float32 result. The transpose that JAX derives for
# that has a float32 operand, so the product is a primitive that is its own transpose.
_rounded = Primitive("rounded_matmul")


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _multiply(x: jax.Array, matrix: jax.Array, *, axis: int) -> jax.Array:
    out = jax.lax.dot_general(_rows(x).astype(matrix.dtype), matrix, (([1], [axis]), ([], [])), None, x.dtype)
    return out.reshape(*x.shape[:-1], -1)


def _batched(operands: Any, batch_axes: Any, *, axis: int) -> tuple[jax.Array, int]:
    if batch_axes[1] is None:
        return _rounded.bind(jnp.moveaxis(operands[0], batch_axes[0], 0), operands[1], axis=axis), 0
    return jax.vmap(functools.partial(_multiply, axis=axis), tuple(batch_axes))(*operands), 0


def _by_matrix(cotangent: jax.Array, x: jax.Array, _: Any, *, axis: int) -> jax.Array:
    product = _rounded.bind(_rows(x).T, _rows(cotangent).astype(jnp.bfloat16), axis=0)
    return jnp.moveaxis(product, 0, axis).astype(jnp.bfloat16)


_rounded.def_impl(_multiply)
_rounded.def_abstract_eval(lambda x, matrix, axis: x.update(shape=(*x.shape[:-1], matrix.shape[1 - axis])))
mlir.register_lowering(_rounded, mlir.lower_fun(_multiply, multiple_results=False))
batching.primitive_batchers[_rounded] = _batched
ad.defbilinear(_rounded, lambda cotangent, _, matrix, axis: _rounded.bind(cotangent, matrix, axis=1 - axis), _by_matrix)


def matmul(x: jax.Array, matrix: jax.Array, axis: int = 0) -> jax.Array:
    """Contract the last axis of `x` with this axis of the matrix."""
    mixed = (x.dtype, matrix.dtype) == (jnp.float32, jnp.bfloat16)
    return (_rounded.bind if mixed else _multiply)(x, matrix, axis=axis)
