"""Orbax checkpoints: checkpoint_<step>/ holds the weights, the optimizer's state and a description."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, Self

import jax
import orbax.checkpoint as ocp

from audiolm_jax.errors import UserError
from audiolm_jax.storage import documents

_PREFIX = "checkpoint"


@dataclasses.dataclass(frozen=True)
class Description:
    FORMAT: ClassVar[str] = "checkpoint"
    VERSION: ClassVar[int] = 1

    model: dict[str, Any]  # a document in a format of its own
    tokenizers: dict[str, str]  # for each stream that the model uses, where its tokenizer was


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A finished checkpoint. Reading one changes nothing in its directory."""

    path: Path
    step: int

    def description(self) -> Description:
        return documents.read(self.path / "description" / "metadata", Description)

    def restore(self, item: str, shapes: Mapping[str, Any]) -> dict[str, jax.Array]:
        """`weights` or `optimizer`, sharded as `shapes` say and otherwise on one device."""
        default = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        target = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or default)
            for name, x in shapes.items()
        }
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore((self.path / item).absolute(), target)


def _at(path: Path) -> Checkpoint | None:
    match = re.fullmatch(rf"{_PREFIX}_(\d+)", path.name)  # an unfinished one has a suffix
    return Checkpoint(path, int(match[1])) if match and path.is_dir() else None


def latest(model_dir: Path) -> Checkpoint | None:
    found = filter(None, map(_at, model_dir.glob(f"{_PREFIX}_*")))
    return max(found, key=lambda checkpoint: checkpoint.step, default=None)


def find(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the latest one in it."""
    if checkpoint := _at(path) or latest(path):
        return checkpoint
    cause = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{path} {cause}. Give the MODEL_DIR of a trained stage.")


class Writer:
    """Saves in the background. Leaving the `with` block waits for the last save."""

    def __init__(self, model_dir: Path, description: Description, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(
            step_prefix=_PREFIX, max_to_keep=keep, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(model_dir.absolute(), options=options)
        self._description = documents.to_json(description)

    def save(self, step: int, weights: Mapping[str, jax.Array], optimizer: Mapping[str, jax.Array]) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(weights),
            optimizer=ocp.args.StandardSave(optimizer),
            description=ocp.args.JsonSave(self._description),
        )
        self._manager.save(step, args=items, force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._manager.close()
