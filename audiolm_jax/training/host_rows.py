"""Which rows of a batch a host holds, and how they become one array over all hosts."""

import collections
from typing import Any

import jax
from jax.sharding import NamedSharding

from audiolm_jax.data.loader import Share
from audiolm_jax.errors import UserError
from audiolm_jax.training.steps import Batch


def share_of(rows: NamedSharding, batch_size: int) -> Share:
    held: dict[int, set[int]] = collections.defaultdict(set)
    parts: Any = rows.devices_indices_map((batch_size,))
    for device, (part,) in parts.items():
        held[device.process_index].update(range(batch_size)[part])
    shares = sorted({tuple(sorted(indices)) for indices in held.values()})
    if sum(map(len, shares)) != batch_size:
        raise UserError("On this mesh the hosts' rows of a batch overlap in part. Change num_partitions.")
    own = tuple(sorted(held[jax.process_index()]))
    return Share(own, batch_size, shares.index(own), len(shares))


def to_devices(own_rows: Batch, rows: NamedSharding, batch_size: int) -> Batch:
    return {
        name: jax.make_array_from_process_local_data(rows, x, (batch_size, *x.shape[1:]))
        for name, x in own_rows.items()
    }
