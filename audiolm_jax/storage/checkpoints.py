"""Orbax checkpoints: checkpoint_<step>/ holds the weights, the optimizer's state and a description."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from audiolm_jax import files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket, resolved
from audiolm_jax.storage import documents

PREFIX, COMMITTED = "checkpoint", "commit_success.txt"
READERS, HELD_OUT = "readers", "held_out"
CHECKED, CHECKSUMS = ("weights", "optimizer"), "checksums"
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


def checksums(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The sum of each one's words, which is the same on the host and however it is sharded."""
    return {name: x.view(f"u{x.dtype.itemsize}").sum(dtype=np.uint32) for name, x in arrays.items()}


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
        there = (self.path / HELD_OUT).exists()
        return documents.from_json(HeldOut, self._json(HELD_OUT), self.path) if there else None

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
        if item in CHECKED and checksums(arrays) != self._json(CHECKSUMS).get(item):
            raise Damaged(self.path, f"the checksums of its {item} are wrong")
        return arrays

    def damage(self) -> str | None:
        """It reads everything."""
        try:
            self.description(), self.held_out(), self.readers()
            for item in CHECKED:
                self.read(item)
        except Damaged as error:
            return error.cause
        return None

    def readers(self) -> list[bytes]:
        """The state of each of the data's readers, where a step's number alone does not give it."""
        stored = self.read(READERS) if (self.path / READERS).exists() else {}
        return [stored[str(index)].tobytes() for index in range(len(stored))]


def finished_at(path: Location) -> Checkpoint | None:
    match = re.fullmatch(rf"{PREFIX}_(\d+)", path.name)
    # On a disk an unfinished one has a suffix. A bucket cannot rename, so there Orbax marks the finished.
    finished = match and ((path / COMMITTED).exists() if in_bucket(path) else path.is_dir())
    return Checkpoint(path, int(match[1])) if match and finished else None


def newest_first(model_dir: Location) -> Iterator[Checkpoint]:
    # With no leading zeros, the longer number is the larger.
    paths = sorted(model_dir.glob(f"{PREFIX}_*"), key=lambda path: (len(path.name), path.name))
    return filter(None, map(finished_at, reversed(paths)))


def latest(model_dir: Location) -> Checkpoint | None:
    return next(newest_first(model_dir), None)


def whole(model_dir: Location) -> Checkpoint | None:
    """The latest that is not damaged."""
    return next((x for x in newest_first(model_dir) if not x.damage()), None)


def described(model_dir: Location) -> Checkpoint | None:
    """The latest whose description can be read. That takes no time, and all of one run's are the same."""
    for checkpoint in newest_first(model_dir):
        with contextlib.suppress(Damaged):
            checkpoint.description()
            return checkpoint
    return None


def best(model_dir: Location) -> Checkpoint | None:
    """That with the lowest held-out loss, or the latest if none has one."""
    finished = list(newest_first(model_dir))
    chosen, lowest = finished[0] if finished else None, None
    for checkpoint in reversed(finished):
        if (held_out := checkpoint.held_out()) and held_out.replaces(lowest):
            chosen, lowest = checkpoint, held_out
    return chosen


def find(
    path: Location, step: int | None = None, usual: Callable[[Location], Checkpoint | None] = latest
) -> Checkpoint:
    """The checkpoint at `path`, or else that of `step` in it, or else the `usual` one."""
    found = finished_at(path) or (usual(path) if step is None else finished_at(path / f"{PREFIX}_{step}"))
    if found:
        return found
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the MODEL_DIR of a trained stage.")
    if steps := sorted(kept.step for kept in newest_first(path)):
        raise UserError(f"{path} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}.")
    raise UserError(f"{path} holds no checkpoint. Give the MODEL_DIR of a trained stage.")
