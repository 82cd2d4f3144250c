"""Layers of one shape, stacked and run in a scan, so that depth costs no time to compile."""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float
from pydantic import Field, PositiveInt

from audiolm_jax import limits, sharding
from audiolm_jax.errors import UserError
from audiolm_jax.layers import attention
from audiolm_jax.layers.dropout import Dropout, RowKeys, split_keys

Hidden = Float[Array, "batch time width"]


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The size of a Transformer, or of a Conformer."""

    layers: Annotated[PositiveInt, Field(le=limits.LAYERS)]
    width: Annotated[PositiveInt, Field(le=limits.WIDTH)]
    heads: PositiveInt
    mlp_width: Annotated[PositiveInt, Field(le=8 * limits.WIDTH)]
    dropout_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    remat: bool = False  # compute each layer again in the backward pass, to save memory

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} cannot be split into {self.heads} heads.")


def by_example(x: Hidden) -> Hidden:
    return sharding.constrained(x, "batch", None, None)


def stacked[B: nnx.Module](build: Callable[[nnx.Rngs], B], layers: int, rngs: nnx.Rngs) -> B:
    return jax.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs(), layers))


def unstacked[Tree](blocks: Tree, layers: int) -> list[Tree]:
    """A scan would copy each layer's weights every time that it runs."""
    leaves, structure = jax.tree.flatten(blocks)
    parts = [jnp.unstack(x) for x in leaves]
    return [jax.tree.unflatten(structure, [each[at] for each in parts]) for at in range(layers)]


def run_stacked[B: nnx.Module](
    blocks: B,
    call: Callable[[B, Hidden, Dropout], Hidden],
    x: Hidden,
    config: TransformerConfig,
    dropout_keys: RowKeys | None,
) -> tuple[Hidden, Dropout]:
    """Also returns the dropout that the input met, to go on with for the output."""
    rate = config.dropout_rate
    keys = None if dropout_keys is None else split_keys(dropout_keys, config.layers + 1)

    def layer(x: Hidden, inputs: tuple[B, RowKeys | None]) -> tuple[Hidden, None]:
        block, own_keys = inputs
        return call(block, x, Dropout(rate, own_keys)), None

    drop = Dropout(rate, None if keys is None else keys[0])
    policy = jax.checkpoint_policies.save_only_these_names(attention.RESULT)
    # On a GPU, a scan also copies all that the backward pass needs into stacks, and out again.
    scanned = sharding.platform() != "cuda"
    body = jax.checkpoint(layer, prevent_cse=not scanned, policy=policy) if config.remat else layer
    x, inputs = drop(by_example(x)), (blocks, None if keys is None else keys[1:])
    if scanned:
        return lax.scan(body, x, inputs)[0], drop
    body = jax.jit(body)  # traced once for all layers
    for each in unstacked(inputs, config.layers):
        x, _ = body(x, each)
    return x, drop
