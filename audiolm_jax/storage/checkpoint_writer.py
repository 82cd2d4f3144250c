"""All that changes a model directory's checkpoints. Only the holder of its lease may."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from audiolm_jax import files
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage import documents
from audiolm_jax.storage.checkpoints import (
    CHECKED,
    CHECKSUMS,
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
        options = ocp.CheckpointManagerOptions(step_prefix=PREFIX, preservation_policy=self)
        self._manager = ocp.CheckpointManager(resolved(model_dir), options=options)
        self._description = documents.to_json(description)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks at each save, oldest first, and deletes the others once that save is finished."""
        period, steps = self._keep_period, [each.step for each in checkpoints]
        kept = {*steps[-self._keep :], self._best_step}
        return [step in kept or bool(period and step % period == 0) for step in steps]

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
        self._manager.close()
