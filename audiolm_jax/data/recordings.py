"""One recording of a corpus: what is known of it unread, and what reading it gives."""

import abc
import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import pydantic

from audiolm_jax import audio, text_files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

log = logging.getLogger(__name__)

Role = Literal["train", "validation", "unused"]
Stretch = tuple[float, float]  # seconds


class Contents(NamedTuple):
    blocks: Iterator[audio.Clip]
    speaker: str | None
    transcript: str | None
    speech: list[Stretch] | None = None  # where the corpus says that there is a voice


@dataclasses.dataclass(frozen=True)
class Recording(abc.ABC):
    source: str  # its name within the corpus
    size: int  # bytes
    speaker: str | None
    subset: str | None  # what --subset calls the part that it belongs to
    role: Role  # what the corpus's makers meant that part for

    @abc.abstractmethod
    def seconds(self) -> float:
        """Perhaps an estimate. Like `read`, it may raise `UnreadableAudio`."""

    @abc.abstractmethod
    def read(self) -> Contents: ...


def role_of(subset: str) -> Role:
    """By the usual names of splits. `duplicate` is Libri-Light's, and in none of its sets."""
    if subset.startswith(("test", "duplicate")):
        return "unused"
    return "validation" if subset.startswith(("dev", "val")) else "train"


def require_distinct_stems(recordings: Iterable[Recording], namer: str) -> None:
    """For a list that names files without their folders and suffixes."""
    counts = collections.Counter(PurePosixPath(recording.source).stem for recording in recordings)
    for stem, count in counts.items():
        if count > 1:
            raise UserError(f"{namer} the file {stem}, and the audio has {count} of that name. Keep one.")


class _Activity(pydantic.BaseModel):
    voice_activity: list[tuple[pydantic.FiniteFloat, pydantic.FiniteFloat]]


def _text(path: Location) -> str:
    """A file that is no text costs its recordings their transcripts, and no more."""
    try:
        return text_files.read(path)
    except UserError as error:
        log.warning("%s", error)
        return ""


@functools.lru_cache(maxsize=16)
def _chapter(path: Location) -> dict[str, str]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: " ".join(row[1:]) for row in rows if row}


@dataclasses.dataclass(frozen=True)
class AudioFile(Recording):
    path: Location
    transcript: str | None = None
    neighbours: tuple[str, ...] = ()  # the files in its folder that describe it, the best first

    def seconds(self) -> float:
        return audio.duration(self.path)

    def read(self) -> Contents:
        transcript, speech = self.transcript, None
        for path in (self.path.with_name(name) for name in self.neighbours):
            if path.suffix.lower() == ".json":
                try:
                    speech = _Activity.model_validate_json(_text(path)).voice_activity
                except pydantic.ValidationError:  # other corpora keep other things under that name
                    continue
            elif path.stem.casefold() == self.path.stem.casefold():
                transcript = transcript or " ".join(_text(path).split())
            else:
                transcript = transcript or _chapter(path).get(self.path.stem)
        return Contents(audio.stream_audio(self.path), self.speaker, transcript or None, speech)
