"""The compiled steps of training, and the sharded state that they act on."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from audiolm_jax import sharding
from audiolm_jax.layers.weights import Weights, variables, weights_of, with_weights
from audiolm_jax.models.losses import Metrics, Total

Batch = Mapping[str, Any]

# Builds a module with a method `loss(batch, dropout_key) -> (objective, metrics)`. The objective is a sum,
# which the trainer divides by the weight of `metrics["loss"]` over the whole batch.
Build = Callable[[nnx.Rngs], Any]


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


def _summed(function: Callable[[Batch, Array], Any], batch: Batch, parts: int) -> Any:
    """The sum of `function` over microbatches, each of which takes an equal share of every device's rows."""
    if parts == 1:
        return function(batch, jnp.array(0))
    split = jax.tree.map(lambda x: x.reshape(len(x) // parts, parts, *x.shape[1:]), batch)

    def on_part(index: Array) -> Any:
        return function(jax.tree.map(lambda x: x[:, index], split), index)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_part, jnp.array(0)))
    return lax.fori_loop(0, parts, lambda index, sums: jax.tree.map(jnp.add, sums, on_part(index)), zeros)


class Steps:
    def __init__(
        self, build: Build, optimizer: optax.GradientTransformation, mesh: Mesh, microbatches: int
    ) -> None:
        self._build, self._optimizer, self._microbatches = build, optimizer, microbatches
        self._template = jax.eval_shape(lambda: build(nnx.Rngs(0)))
        self.variables = variables(self._template)
        self._trained = [name for name, variable in self.variables.items() if isinstance(variable, nnx.Param)]
        replicated, rows = sharding.on_axes(mesh), sharding.on_axes(mesh, "batch")

        def place(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """A weight, and each moment of its shape, goes where the weight's logical axes say."""
            variable = self.variables.get(getattr(path[-1], "key", ""))
            if variable is None or variable.shape != x.shape:
                return x.update(sharding=replicated)
            return x.update(sharding=sharding.of_variable(mesh, variable))

        self.shapes = jax.tree.map_with_path(place, jax.eval_shape(self._initial, jax.random.key(0), {}))
        state = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.initial = jax.jit(self._initial, out_shardings=state)
        self.train = jax.jit(
            self._train,
            in_shardings=(state, rows, replicated, replicated),
            out_shardings=(state, replicated),
            donate_argnums=0,
        )
        self.evaluate = jax.jit(self._evaluate, in_shardings=(state.weights, rows), out_shardings=replicated)

    def _initial(self, key: PRNGKeyArray, given: Weights) -> TrainState:
        """Random weights, but for those that are `given`."""
        weights = weights_of(self._build(nnx.Rngs(key))) | given
        return TrainState(weights, self._optimizer.init({name: weights[name] for name in self._trained}))

    def _train(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray, step: Array
    ) -> tuple[TrainState, Metrics]:
        trained = {name: state.weights[name] for name in self._trained}

        def objective(trained: Weights, part: Batch, index: Array) -> tuple[Array, Metrics]:
            dropout_key = jax.random.fold_in(jax.random.fold_in(key, step), index)
            return with_weights(self._template, state.weights | trained).loss(part, dropout_key)

        gradient = functools.partial(jax.grad(objective, has_aux=True), trained)
        grads, metrics = _summed(gradient, batch, self._microbatches)
        grads = optax.tree.scale(1 / jnp.maximum(metrics["loss"].weight, 1), grads)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, trained)
        metrics["gradient_norm"] = Total(optax.tree.norm(grads), jnp.ones(()))
        return TrainState(state.weights | optax.apply_updates(trained, updates), optimizer), metrics

    def _evaluate(self, weights: Weights, batch: Batch) -> Metrics:
        model = with_weights(self._template, weights)
        return _summed(lambda part, _: model.loss(part, None)[1], batch, self._microbatches)
