"""Orbax checkpoints: checkpoint_<step>/ holds the weights, the optimizer's state and a description."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from audiolm_jax import files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket, resolved
from audiolm_jax.storage import documents

log = logging.getLogger(__name__)

_PREFIX, _COMMITTED = "checkpoint", "commit_success.txt"
_READERS, _HELD_OUT = "readers", "held_out"
_CHECKED, _CHECKSUMS = ("weights", "optimizer"), "checksums"
# TensorStore's words for a failure that says nothing about the files.
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED"
)


class Damaged(UserError):
    def __init__(self, path: Location, cause: str) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Use another step, or train again from the last whole checkpoint."
        )
        self.cause = cause


def _checksums(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The sum of each one's words, which is the same on the host and however it is sharded."""
    return {name: x.view(f"u{x.dtype.itemsize}").sum(dtype=np.uint32) for name, x in arrays.items()}


_checksums_on_devices = jax.jit(_checksums)


@dataclasses.dataclass(frozen=True)
class Description:
    FORMAT: ClassVar[str] = "checkpoint"
    VERSION: ClassVar[int] = 1

    model: dict[str, Any]  # a document in a format of its own
    tokenizers: dict[str, str]  # for each stream that the model uses, where its tokenizer was
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # the data and what acts on it


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A stage's nats a held-out token."""

    FORMAT: ClassVar[str] = "held-out-loss"
    VERSION: ClassVar[int] = 1

    loss: float
    unigram_loss: float
    tokens: int

    def replaces(self, earlier: HeldOut | None) -> bool:
        """As the best. A loss over other tokens does not compare, so the later one stands."""
        return earlier is None or earlier.tokens != self.tokens or self.loss <= earlier.loss


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A finished checkpoint. Reading one changes nothing in its directory."""

    path: Location
    step: int

    def _json(self, item: str) -> Any:
        try:
            return documents.read_json(self.path / item / "metadata")
        except (FileNotFoundError, UserError) as error:
            raise Damaged(self.path, f"its {item} cannot be read") from error

    def description(self) -> Description:
        return documents.from_json(Description, self._json("description"), self.path)

    def held_out(self) -> HeldOut | None:
        """Only a stage has it, and only at a step that was evaluated."""
        there = (self.path / _HELD_OUT).exists()
        return documents.from_json(HeldOut, self._json(_HELD_OUT), self.path) if there else None

    def require_same(self, description: Description) -> None:
        """Refuses to go on as a run that would not have led here. The tokenizers may have moved."""
        stored = dataclasses.replace(self.description(), tokenizers=description.tokenizers)
        if changes := documents.differences(stored, description):
            raise UserError(
                f"{self.path.parent} holds a run with other settings or other records ({changes}). Choose "
                "another directory, and set INITIAL_CHECKPOINT_PATH to keep the weights."
            )

    def restore(self, item: str, shapes: Mapping[str, Any]) -> dict[str, jax.Array]:
        """`weights` or `optimizer`, sharded as `shapes` say. Every host must call it."""
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(resolved(self.path / item), dict(shapes))

    def _unchecked(self, item: str) -> dict[str, np.ndarray]:
        alone = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()}, "read")
        handler, path = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), resolved(self.path / item)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            names = handler.metadata(path).keys()
            as_arrays = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            return checkpointer.restore(path, ocp.args.PyTreeRestore(restore_args=as_arrays))

    def read(self, item: str) -> dict[str, np.ndarray]:
        """An item in this host's memory, whatever the other hosts are doing."""
        try:
            arrays = self._unchecked(item)
        except Exception as error:  # each of Orbax's layers fails in its own way
            passing = isinstance(error, (MemoryError, *files.refusals())) or _PASSING.search(str(error))
            if passing and not isinstance(error, FileNotFoundError):
                raise
            raise Damaged(self.path, f"its {item} cannot be read") from error
        if item in _CHECKED and _checksums(arrays) != self._json(_CHECKSUMS).get(item):
            raise Damaged(self.path, f"the checksums of its {item} are wrong")
        return arrays

    def damage(self) -> str | None:
        """It reads everything."""
        try:
            self.description(), self.held_out(), self.readers()
            for item in _CHECKED:
                self.read(item)
        except Damaged as error:
            return error.cause
        return None

    def readers(self) -> list[bytes]:
        """The state of each of the data's readers, where a step's number alone does not give it."""
        stored = self.read(_READERS) if (self.path / _READERS).exists() else {}
        return [stored[str(index)].tobytes() for index in range(len(stored))]


def _at(path: Location) -> Checkpoint | None:
    match = re.fullmatch(rf"{_PREFIX}_(\d+)", path.name)
    # On a disk an unfinished one has a suffix. A bucket cannot rename, so there Orbax marks the finished.
    finished = match and ((path / _COMMITTED).exists() if in_bucket(path) else path.is_dir())
    return Checkpoint(path, int(match[1])) if match and finished else None


def _newest_first(model_dir: Location) -> Iterator[Checkpoint]:
    # With no leading zeros, the longer number is the larger.
    paths = sorted(model_dir.glob(f"{_PREFIX}_*"), key=lambda path: (len(path.name), path.name))
    return filter(None, map(_at, reversed(paths)))


def latest(model_dir: Location) -> Checkpoint | None:
    return next(_newest_first(model_dir), None)


def whole(model_dir: Location) -> Checkpoint | None:
    """The latest that is not damaged."""
    return next((x for x in _newest_first(model_dir) if not x.damage()), None)


def described(model_dir: Location) -> Checkpoint | None:
    """The latest whose description can be read. That takes no time, and all of one run's are the same."""
    for checkpoint in _newest_first(model_dir):
        with contextlib.suppress(Damaged):
            checkpoint.description()
            return checkpoint
    return None


def best(model_dir: Location) -> Checkpoint | None:
    """That with the lowest held-out loss, or the latest if none has one."""
    finished = list(_newest_first(model_dir))
    chosen, lowest = finished[0] if finished else None, None
    for checkpoint in reversed(finished):
        if (held_out := checkpoint.held_out()) and held_out.replaces(lowest):
            chosen, lowest = checkpoint, held_out
    return chosen


def find(
    path: Location, step: int | None = None, usual: Callable[[Location], Checkpoint | None] = latest
) -> Checkpoint:
    """The checkpoint at `path`, or else that of `step` in it, or else the `usual` one."""
    found = _at(path) or (usual(path) if step is None else _at(path / f"{_PREFIX}_{step}"))
    if found:
        return found
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the MODEL_DIR of a trained stage.")
    if steps := sorted(kept.step for kept in _newest_first(path)):
        raise UserError(f"{path} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}.")
    raise UserError(f"{path} holds no checkpoint. Give the MODEL_DIR of a trained stage.")


def remove_unfinished(model_dir: Location) -> None:
    """What a kill in mid-save left. In a bucket, Orbax's own clean-up would take every other folder too."""
    for path in list(model_dir.glob(f"{_PREFIX}_*")):
        if re.fullmatch(rf"{_PREFIX}_\d+(\.orbax-checkpoint-tmp.*)?", path.name) and not _at(path):
            files.remove_folder(path)


def set_aside_damaged(model_dir: Location) -> None:
    """Those after the last whole one. Their steps will be saved again."""
    for checkpoint in _newest_first(model_dir):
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
        options = ocp.CheckpointManagerOptions(step_prefix=_PREFIX, preservation_policy=self)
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
            _CHECKSUMS: ocp.args.JsonSave(dict(zip(_CHECKED, jax.tree.map(int, sums), strict=True))),
            "weights": ocp.args.StandardSave(weights),
            "optimizer": ocp.args.StandardSave(optimizer),
            "description": ocp.args.JsonSave(self._description),
        }
        if readers and all(readers):
            states = {str(index): np.frombuffer(state, np.uint8) for index, state in enumerate(readers)}
            items[_READERS] = ocp.args.StandardSave(states)
        if held_out:
            items[_HELD_OUT] = ocp.args.JsonSave(documents.to_json(held_out))
        if self.would_be_best(held_out):
            self._best_step, self._lowest = step, held_out
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()
