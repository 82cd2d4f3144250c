"""Dashboards: TensorBoard always, and Weights & Biases on request."""

import contextlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from audiolm_jax import extras
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError


class Board(Protocol):
    def write(self, step: int, values: Mapping[str, float]) -> None: ...
    def write_audio(self, step: int, clips: Mapping[str, Clip]) -> None: ...
    def close(self) -> None: ...


def _wav(clip: Clip) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        clip.save(Path(folder, "clip.wav"))
        return Path(folder, "clip.wav").read_bytes()


def _events_file(folder: Path, step: int) -> Any:
    from tensorboardX.event_file_writer import EventsWriter  # here, since it imports PyTorch if that is there

    folder.mkdir(parents=True, exist_ok=True)
    return EventsWriter(str(folder / "events"), f".{step}")


def _event(step: int, **content: Any) -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event(wall_time=time.time(), step=step, **content)


class TensorBoard:
    """In the caller's thread: tensorboardX's own would die on a full disk, and then block the run."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder, self._writer = folder, _events_file(folder, first_step)
        # TensorBoard then drops what an earlier start logged from this step on.
        self._writer.write_event(_event(first_step, session_log={"status": "START"}))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            scalar = {"tag": name if "/" in name else f"train/{name}", "simple_value": value}
            self._writer.write_event(_event(step, summary={"value": [scalar]}))
        self._writer.flush()

    def write_audio(self, step: int, clips: Mapping[str, Clip]) -> None:
        """In a file of its own, which a bucket then gets only once."""

        def sound(clip: Clip) -> dict[str, Any]:
            sizes = {"sample_rate": clip.sample_rate, "num_channels": 1, "length_frames": len(clip.wave)}
            return sizes | {"encoded_audio_string": _wav(clip), "content_type": "audio/wav"}

        sounds = [{"tag": name, "audio": sound(clip)} for name, clip in clips.items()]
        with contextlib.closing(_events_file(self._folder / "samples", step)) as writer:
            writer.write_event(_event(step, summary={"value": sounds}))

    def close(self) -> None:
        self._writer.close()


def require_wandb() -> None:
    extras.require("wandb", "wandb_project", "wandb")


class WeightsAndBiases:
    """Each start is a run of its own in one group, since W&B drops steps that a run has seen before."""

    def __init__(self, project: str, group: str, config: Mapping[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(project=project, group=group, config=dict(config))
        except wandb.Error as error:
            raise UserError(f"Cannot log to Weights & Biases: {str(error).splitlines()[0]}") from error
        self._audio = wandb.Audio

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def write_audio(self, step: int, clips: Mapping[str, Clip]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for number, (name, clip) in enumerate(clips.items()):
                clip.save(f"{folder}/{number}.wav")
                self._run.log({name: self._audio(f"{folder}/{number}.wav")}, step=step)

    def close(self) -> None:
        self._run.finish()
