"""A folder of audio files, with their speakers, transcripts and held-out split."""

import collections
import dataclasses
import functools
import hashlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from audiolm_jax import audio
from audiolm_jax.errors import UserError
from audiolm_jax.storage.records import Split

_AUDIO_SUFFIX = re.compile(
    r"\.(aac|aif[cf]?|amr|ape|au|caf|flac|m4[ab]|mk[av]|mov|mp[234]|og[ag]|"
    r"opus|rf64|sph|w64|wave?|webm|wma|wv)",
    re.IGNORECASE,
)
_HELD_OUT_SHARE, _MOST_HELD_OUT_SECONDS = 0.05, 7200
_ENOUGH_SPEAKERS = 20
_LIBRISPEECH_STEM = re.compile(r"(\d+)-(\d+)-\d+")


@dataclasses.dataclass(frozen=True)
class Recording:
    path: Path
    source: str  # relative to the corpus
    seconds: float
    speaker: str | None


@dataclasses.dataclass(frozen=True)
class Corpus:
    splits: dict[Split, list[Recording]]
    skipped: dict[str, str]  # file: reason

    @property
    def seconds(self) -> float:
        return sum(recording.seconds for split in self.splits.values() for recording in split)


def _audio_files(root: Path, leave_out: Path | None) -> Iterator[Path]:
    """In a fixed order. Hidden names are left out, and a folder reached by several links counts once."""
    seen = {leave_out.resolve()} if leave_out else set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if _AUDIO_SUFFIX.fullmatch(path.suffix))


def _speaker(relative: Path) -> str | None:
    if match := _LIBRISPEECH_STEM.fullmatch(relative.stem):
        return match[1]
    return relative.parts[0] if len(relative.parts) > 1 else None


def _split(recordings: list[Recording]) -> dict[Split, list[Recording]]:
    """Holds out whole speakers, or whole files where speakers are few, in the order of their hashes."""
    by_speaker = len({recording.speaker for recording in recordings}) >= _ENOUGH_SPEAKERS
    groups = [(by_speaker and recording.speaker) or recording.source for recording in recordings]
    seconds: dict[str, float] = collections.defaultdict(float)
    for group, recording in zip(groups, recordings, strict=True):
        seconds[group] += recording.seconds
    # A group that is most of the corpus stays in training, as does the only one.
    half = sum(seconds.values()) / 2
    candidates = [group for group in seconds if seconds[group] <= half]
    candidates.sort(key=lambda group: hashlib.sha256(group.encode()).digest())
    held_out, held_out_seconds = set(), 0.0
    for group in candidates[: math.ceil(_HELD_OUT_SHARE * len(seconds))]:
        if held_out_seconds < _MOST_HELD_OUT_SECONDS:
            held_out.add(group)
            held_out_seconds += seconds[group]
    splits: dict[Split, list[Recording]] = {"train": [], "validation": []}
    for group, recording in zip(groups, recordings, strict=True):
        splits["validation" if group in held_out else "train"].append(recording)
    return splits


def scan(root: Path, leave_out: Path | None = None) -> Corpus:
    """Every audio file under `root`, but for the folder `leave_out`. Only headers are read."""
    if not root.is_dir():
        raise UserError(f"The audio folder {root} {'is a file' if root.exists() else 'does not exist'}.")
    recordings, skipped = [], {}
    for path in _audio_files(root, leave_out):
        relative = Path(os.fsencode(path.relative_to(root)).decode(errors="backslashreplace"))
        try:
            recordings.append(Recording(path, relative.as_posix(), audio.duration(path), _speaker(relative)))
        except audio.UnreadableAudio as error:
            skipped[relative.as_posix()] = error.reason
    if skipped and not recordings:
        source, reason = next(iter(skipped.items()))
        raise UserError(f"No file in {root} can be read as audio. The first is {source}: {reason}.")
    if not recordings:
        raise UserError(
            f"There are no audio files in {root} (such as .wav, .flac, .mp3, .m4a, .ogg or .opus)."
        )
    return Corpus(_split(recordings), skipped)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


@functools.lru_cache(maxsize=1)
def _chapter(path: Path) -> dict[str, str]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: " ".join(row[1:]) for row in rows if row}


def transcript(path: Path) -> str | None:
    """From a text file beside the audio, or from LibriSpeech's list for the chapter."""
    if own := " ".join(_text(path.with_suffix(".txt")).split()):
        return own
    match = _LIBRISPEECH_STEM.fullmatch(path.stem)
    return _chapter(path.with_name(f"{match[1]}-{match[2]}.trans.txt")).get(path.stem) if match else None
