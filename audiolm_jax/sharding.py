"""The (data, model) mesh, and the table that maps logical axes onto it."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from audiolm_jax.errors import UserError

LOGICAL_AXES = {
    "batch": "data",
    "heads": "model",
    "mlp": "model",
    "vocab": "model",
    "embed": None,
}


def make_mesh(num_partitions: int) -> Mesh:
    """All devices, with each replica of the model split over `num_partitions` of them."""
    devices = jax.device_count()
    if devices % num_partitions:
        raise UserError(f"num_partitions is {num_partitions}, which does not divide the {devices} devices.")
    shape = (devices // num_partitions, num_partitions)
    return jax.make_mesh(shape, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto))


def on_axes(mesh: Mesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(axis and LOGICAL_AXES[axis] for axis in axes)))


def parameter(value: jax.Array, *axes: str | None) -> nnx.Param:
    """A parameter with the logical names of its last axes."""
    return nnx.Param(value, logical_axes=axes)


def of_variable(mesh: Mesh, variable: nnx.Variable[Any]) -> NamedSharding:
    """Axes with no name, such as that of stacked layers, are replicated."""
    axes = variable.get_metadata().get("logical_axes", ())
    return on_axes(mesh, *[None] * (len(variable.shape) - len(axes)), *axes)
