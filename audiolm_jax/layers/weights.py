"""A module's arrays as a flat dictionary, under the names that checkpoints and bundles store."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from audiolm_jax.errors import UserError

Weights = dict[str, Array]


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def variables(module: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    return {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def weights_of(module: nnx.Module) -> Weights:
    return {name: variable.get_value() for name, variable in variables(module).items()}


def template_of[M: nnx.Module](build: Callable[[nnx.Rngs], M]) -> M:
    """What `build` makes, with shapes in the place of arrays."""
    return jax.eval_shape(lambda: build(nnx.Rngs(0)))


def with_weights[M: nnx.Module](template: M, weights: Mapping[str, Any]) -> M:
    """A copy of `template`, which may hold only shapes, with every array taken from `weights`."""
    graph, state = nnx.split(template)
    return nnx.merge(
        graph, nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state)
    )


def with_stored_weights[M: nnx.Module](template: M, weights: Mapping[str, Any], description: object) -> M:
    """For a `template` that was built from a stored `description`, which may not be that of the weights."""
    for name, wanted in weights_of(template).items():
        if name not in weights or weights[name].shape != wanted.shape:
            raise UserError(f"The shape of {name} does not fit {description}. Copy or export it again.")
    return with_weights(template, weights)
