"""All that changes a model directory's checkpoints. Only the holder of its lease may."""

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp

from audiolm_jax import files, hosts
from audiolm_jax.paths import Location, in_bucket, resolved
from audiolm_jax.storage import documents
from audiolm_jax.storage.checkpoints import (
    CHECKED,
    CHECKSUMS,
    COMMITTED,
    HELD_OUT,
    PREFIX,
    READERS,
    Description,
    HeldOut,
    best,
    checksums,
    finished_at,
    newest_first,
)

log = logging.getLogger(__name__)

_checksums_on_devices = jax.jit(checksums)


def remove_unfinished(model_dir: Location) -> None:
    """What a kill in mid-save left. In a bucket, Orbax's own clean-up would take every other folder too."""
    for path in list(model_dir.glob(f"{PREFIX}_*")):
        if re.fullmatch(rf"{PREFIX}_\d+(\.orbax-checkpoint-tmp.*)?", path.name) and not finished_at(path):
            files.remove_folder(path)


def set_aside_damaged(model_dir: Location) -> None:
    """Those after the last whole one. Their steps will be saved again."""
    for checkpoint in newest_first(model_dir):
        if not (cause := checkpoint.damage()):
            return
        aside = model_dir / f"damaged_{checkpoint.path.name}"
        if aside.exists():
            files.remove_folder(aside)
        files.move_folder(checkpoint.path, aside)
        log.warning(
            "%s is damaged (%s). It is now %s, and training falls back to the one before.",
            checkpoint.path,
            cause,
            aside.name,
        )


class Writer:
    """Saves in the background. It keeps the last `keep`, the best, and every multiple of `keep_period`."""

    def __init__(
        self, model_dir: Location, description: Description, keep: int, keep_period: int | None
    ) -> None:
        self._keep, self._keep_period, so_far = keep, keep_period, best(model_dir)
        self._lowest = so_far.held_out() if so_far else None
        self._best_step = so_far.step if so_far and self._lowest else None
        options = ocp.CheckpointManagerOptions(step_prefix=PREFIX)
        self._manager = ocp.CheckpointManager(resolved(model_dir), options=options)
        self._model_dir, self._description = model_dir, documents.to_json(description)

    def _prune(self) -> None:
        """Orbax would delete in place, where a kill leaves half a checkpoint under a finished one's name."""
        self._manager.wait_until_finished()
        if not hosts.is_first():
            return
        for old in list(newest_first(self._model_dir))[self._keep :]:
            if old.step == self._best_step or (self._keep_period and old.step % self._keep_period == 0):
                continue
            if in_bucket(old.path):
                (old.path / COMMITTED).unlink()
            else:
                files.move_folder(old.path, old.path.with_name(f"{old.path.name}.orbax-checkpoint-tmp"))
        remove_unfinished(self._model_dir)

    def would_be_best(self, held_out: HeldOut | None) -> bool:
        return held_out is not None and held_out.replaces(self._lowest)

    def save(
        self,
        step: int,
        weights: Mapping[str, jax.Array],
        optimizer: Mapping[str, jax.Array],
        readers: Sequence[bytes] = (),
        held_out: HeldOut | None = None,
    ) -> None:
        self._prune()
        sums = jax.device_get([_checksums_on_devices(weights), _checksums_on_devices(optimizer)])
        items = {
            CHECKSUMS: ocp.args.JsonSave(dict(zip(CHECKED, jax.tree.map(int, sums), strict=True))),
            "weights": ocp.args.StandardSave(weights),
            "optimizer": ocp.args.StandardSave(optimizer),
            "description": ocp.args.JsonSave(self._description),
        }
        if readers and all(readers):
            states = {str(index): np.frombuffer(state, np.uint8) for index, state in enumerate(readers)}
            items[READERS] = ocp.args.StandardSave(states)
        if held_out:
            items[HELD_OUT] = ocp.args.JsonSave(documents.to_json(held_out))
        if self.would_be_best(held_out):
            self._best_step, self._lowest = step, held_out
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        with contextlib.closing(self._manager):
            self._prune()
