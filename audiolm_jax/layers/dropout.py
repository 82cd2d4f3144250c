"""Dropout whose masks depend on each example's own key."""

import jax
from jax import Array
from jaxtyping import Key

RowKeys = Key[Array, "batch"]  # one for each example, so that how a batch is split changes no mask


def split_keys(keys: RowKeys, count: int) -> Key[Array, "count batch"]:
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


class Dropout:
    """As in t5x, one mask serves all positions. With no keys it does nothing."""

    def __init__(self, rate: float = 0.0, keys: RowKeys | None = None) -> None:
        self._rate, self._keys = rate, keys

    def __call__(self, x: Array, shared_axis: int = 1) -> Array:
        if self._keys is None or not self._rate:
            return x
        self._keys, keys = split_keys(self._keys, 2)
        shape = [1 if axis == shared_axis else size for axis, size in enumerate(x.shape)]
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self._rate, shape[1:]))(keys)
        return x * (kept / (1 - self._rate))


NO_DROPOUT = Dropout()
