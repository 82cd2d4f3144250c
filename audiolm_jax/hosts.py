"""Several processes, one job. With one process, all of this is trivial."""

import itertools
import os
import uuid
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from audiolm_jax import atomic
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

_LONGEST_WAIT_MS = 20 * 24 * 3600 * 1000  # a host that dies is noticed by its heartbeat, not by this
_barriers = itertools.count()


def join() -> None:
    """Joins the other hosts. JAX finds them on Cloud TPU, GKE, Slurm and Open MPI, unless they are named."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        if "AUDIOLM_PROCESS_COUNT" in os.environ:
            jax.distributed.initialize(
                num_processes=int(os.environ["AUDIOLM_PROCESS_COUNT"]),
                process_id=int(os.environ["AUDIOLM_PROCESS_INDEX"]),
                cluster_detection_method="deactivate",
            )
        else:
            jax.distributed.initialize()
    except (KeyError, ValueError) as error:
        raise UserError(
            f"Cannot find the other hosts ({error}). Set JAX_COORDINATOR_ADDRESS, AUDIOLM_PROCESS_COUNT and "
            "AUDIOLM_PROCESS_INDEX, or use a launcher."
        ) from error


def is_first() -> bool:
    return jax.process_index() == 0


def devices() -> str:
    count, hosts = jax.device_count(), jax.process_count()
    return f"{count} x {jax.devices()[0].device_kind}" + (f" in {hosts} processes" if hosts > 1 else "")


def wait_for_all() -> None:
    """Every host must call this at the same places. Unlike a collective, it may wait for days."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost

        if not jax.distributed.is_initialized():
            raise UserError("These devices span several hosts. Use a launcher, or set AUDIOLM_MULTIHOST=1.")
        multihost.get_barrier_sync_fn()(key=f"audiolm_{next(_barriers)}", timeout_ms=_LONGEST_WAIT_MS)


def on_first(action: Callable[[], object]) -> None:
    """The first host acts, and the others wait until it is done."""
    if is_first():
        action()
    wait_for_all()


def gather(content: bytes) -> list[bytes]:
    """What each host passed, in the order of the hosts."""
    if jax.process_count() == 1:
        return [content]
    lengths = multihost_utils.process_allgather(np.int32(len(content)))
    padded = np.frombuffer(content.ljust(int(lengths.max()) + 1), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def require_shared(folder: Location) -> None:
    """Checks that every host can write to `folder`, and that it is the same folder for all."""
    wait_for_all()
    probes = [folder / f".probe-{name.decode()}" for name in gather(uuid.uuid4().hex.encode())]
    own = probes[jax.process_index()]
    atomic.write_text(own, "")
    wait_for_all()
    unseen = [host for host, probe in enumerate(probes) if not probe.exists()]
    wait_for_all()
    own.unlink()
    wait_for_all()
    if unseen:
        raise UserError(
            f"Host {jax.process_index()} does not see what host {unseen[0]} wrote to {folder}. "
            "Use a bucket, or a file system that all hosts share."
        )
