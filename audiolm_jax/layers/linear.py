"""Matrix products in a compute type, summed in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from audiolm_jax import sharding
from audiolm_jax.runtime import ComputeType, on_cpu

_FEW_ROWS = 32

# For decoding. XLA's CPU back end runs `by_rows` at the speed of memory only if it is left to compile the
# plain loop: not handed to a library, split into a tree, or given float32 copies of the weights made ahead of
# it. The library gets each true product on its own: fused with others, they would run in float32.
_CPU_DECODING_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,while-loop-invariant-code-motion",
    "xla_cpu_prefer_vector_width": 512,
}


@functools.cache
def jit_for_decoding(function: Callable[..., Any], donate: str | None = None) -> Any:
    options = _CPU_DECODING_OPTIONS if on_cpu() else None
    return jax.jit(function, donate_argnames=donate, compiler_options=options)


def product(formula: str, left: Array, right: Array, result: DTypeLike = jnp.float32) -> Array:
    """An einsum in which float32 means float32: by default accelerators would round it to fewer bits."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=result)


def by_rows(
    x: Float[Array, "... rows inputs"],
    matrix: Float[Array, "... outputs inputs"],
    result: DTypeLike = jnp.float32,
) -> Float[Array, "... rows outputs"]:
    """x @ matrix.T. A CPU's library repacks the right side, which for few rows takes longer than using it."""

    def in_general() -> Array:
        return product("...ri,...oi->...ro", x, matrix, result)

    def one_row() -> Array:
        return (x.astype(jnp.float32) * matrix.astype(jnp.float32)).sum(-1)[..., None, :].astype(result)

    def sides_swapped() -> Array:
        return transposed(product("...oi,...ri->...or", matrix, x, result))

    if x.shape[-2] == 1:
        return lax.platform_dependent(cpu=one_row, default=in_general)
    if x.shape[-2] <= _FEW_ROWS and matrix.dtype == jnp.float32:
        return lax.platform_dependent(cpu=sides_swapped, default=in_general)
    return in_general()


def transposed(x: Float[Array, "... rows columns"]) -> Float[Array, "... columns rows"]:
    """The transpose, for the left side of a product or for its result.

    XLA's CPU back end folds a plain one into a bfloat16 product, which then runs in float32 at half the
    speed, or fails as unimplemented. It leaves alone one that passes through a reshape.
    """
    *batch, rows, columns = x.shape

    def in_halves() -> Array:
        halves = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, columns % 2)]).reshape(*batch, rows, 2, -1)
        return jnp.moveaxis(halves, -3, -1).reshape(*batch, -1, rows)[..., :columns, :]

    return lax.platform_dependent(cpu=in_halves, default=lambda: x.mT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(
    x: Float[Array, "... rows inputs"], weight: Float[Array, "... outputs inputs"], dtype: ComputeType
) -> Float[Array, "... rows outputs"]:
    """x @ weight.T, in the type of x. Left to autodiff, its gradient's products would run in float32."""
    return _project_forward(x, weight, dtype)[0]


def _project_forward(x: Array, weight: Array, dtype: ComputeType) -> tuple[Array, tuple[Array, Array]]:
    rounded = x.astype(dtype), weight.astype(dtype)
    return by_rows(*rounded, x.dtype), rounded


def _project_backward(dtype: ComputeType, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    (x, weight), result, grad = saved, grad.dtype, grad.astype(dtype)
    if x.shape[-1] < grad.shape[-1]:  # transpose the smaller of the two
        weight_grad = transposed(product("...ir,...ro->...io", transposed(x), grad))
    else:
        weight_grad = product("...or,...ri->...oi", transposed(grad), x)
    return product("...ro,...oi->...ri", grad, weight, result), weight_grad


project.defvjp(_project_forward, _project_backward)


def activation(x: Array, dtype: ComputeType) -> Array:
    """Inside a network. As in t5x, an accelerator keeps the compute type, which halves the memory traffic."""
    return x.astype(jnp.float32 if sharding.platform() == "cpu" else dtype)


class Linear(nnx.Module):
    def __init__(
        self,
        weight: Float[Array, "outputs inputs"],
        bias: Float[Array, "outputs"] | None = None,
        dtype: ComputeType = "float32",
        axes: tuple[str | None, str | None] = (None, None),
    ) -> None:
        self.weight = sharding.parameter(weight, *axes)
        self.bias = None if bias is None else sharding.parameter(bias, axes[0])
        self.dtype = dtype

    @classmethod
    def random(
        cls,
        rngs: nnx.Rngs,
        inputs: int,
        outputs: int,
        dtype: ComputeType,
        axes: tuple[str | None, str | None],
        gain: float = 1.0,
    ) -> Self:
        return cls(rngs.normal((outputs, inputs)) * gain / math.sqrt(inputs), None, dtype, axes)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        """In float32, whatever the compute type."""
        return self._applied(x.astype(jnp.float32))

    def inner(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return self._applied(activation(x, self.dtype))

    def _applied(self, x: Array) -> Array:
        y = project(x.reshape(-1, x.shape[-1]), self.weight[...], self.dtype).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


def round_weights(module: nnx.Module) -> None:
    """Stores every matrix in its compute type, for a module that will train no more."""
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, Linear):
            layer.weight = nnx.Param(layer.weight[...].astype(layer.dtype))
