"""The clips that a table scores, and how they are chosen from a corpus."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from tqdm import tqdm

from audiolm_jax import audio, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.data.recordings import Recording
from audiolm_jax.errors import Unsupported
from audiolm_jax.evaluation.work import BATCH
from audiolm_jax.storage import tensors

_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Utterance:
    """A recording or what was made of one, under the recording's name, speaker and transcript."""

    name: str
    speaker: str | None
    transcript: str | None
    seconds: float
    key: str  # changes with the audio
    read: Callable[[], Clip]

    def part(self, start: float, stop: float = math.inf) -> Self:
        stop = min(stop, self.seconds)

        def read() -> Clip:
            clip = self.read()
            first, last = (timegrid.frames_within(at, clip.sample_rate) for at in (start, stop))
            return dataclasses.replace(clip, wave=clip.wave[first:last])

        key = tensors.fingerprint(self.key, float(start), float(stop))
        return dataclasses.replace(self, seconds=stop - start, key=key, read=read)


def by_key(utterances: Iterable[Utterance]) -> dict[str, Utterance]:
    return {utterance.key: utterance for utterance in utterances}


def by_clip[T](utterances: Sequence[Utterance], values: Iterable[T]) -> list[list[T]]:
    """The values of each recording's samples, which are not independent."""
    groups = collections.defaultdict(list)
    for utterance, value in zip(utterances, values, strict=True):
        groups[utterance.name].append(value)
    return list(groups.values())


class Rule(NamedTuple):
    """Which clips a table takes."""

    shortest: float
    longest: float
    transcribed: bool = False  # then a longer clip is left out. Otherwise it is cut


class Chosen(NamedTuple):
    utterances: list[Utterance]
    unscored: dict[str, str]  # clip: reason
    summary: str

    def required(self) -> list[Utterance]:
        if not self.utterances:
            first = "".join(
                f" The first that failed is {x}: {y}." for x, y in list(self.unscored.items())[:1]
            )
            raise Unsupported(f"No clip can be scored ({self.summary}).{first}")
        return self.utterances


def in_turns[T](items: Iterable[T], name_and_speaker: Callable[[T], tuple[str, str | None]]) -> list[T]:
    """A fixed, shuffled order in which the speakers take turns, so that any start of it is a fair sample."""
    turns: collections.Counter[str | None] = collections.Counter()

    def turn(item: T) -> int:
        speaker = name_and_speaker(item)[1]
        turns[speaker] += 1
        return turns[speaker]

    return sorted(sorted(items, key=lambda item: tensors.fingerprint(name_and_speaker(item)[0])), key=turn)


def _examined(recording: Recording, rule: Rule) -> Utterance | str | None:
    """Or why it cannot be scored, or None if the rule is not for a clip of its length."""
    limit = rule.longest + rule.transcribed
    try:
        blocks, speaker, transcript, _ = recording.read()
        clip = audio.joined(blocks, limit)
    except audio.UnreadableAudio as error:
        return error.reason
    seconds = float(clip.seconds)
    if rule.transcribed and not rule.shortest <= seconds <= rule.longest:
        return None
    if seconds < rule.shortest:
        return f"it is shorter than {rule.shortest:g} s"
    if rule.transcribed and not any(map(str.isalnum, transcript or "")):
        return "it has no transcript in a .txt beside it, in LibriSpeech's .trans.txt or in a manifest"
    key = tensors.fingerprint(clip.wave, clip.sample_rate)
    return Utterance(
        recording.source,
        speaker,
        transcript,
        seconds,
        key,
        lambda: audio.joined(recording.read().blocks, limit),
    )


def choose(recordings: Sequence[Recording], rule: Rule, most: int | None = None) -> Chosen:
    """Reads the recordings, in turns, until it has the `most`."""
    waiting = in_turns(recordings, lambda recording: (recording.source, recording.speaker))
    utterances: list[Utterance] = []
    unscored, outside, most, read = {}, 0, most or len(waiting), 0
    with (
        ThreadPoolExecutor(_THREADS) as pool,
        tqdm(desc="read", total=most, delay=2, disable=None) as progress,
    ):
        while group := waiting[read : read + min(BATCH, most - len(utterances))]:
            read += len(group)
            for recording, found in zip(
                group, pool.map(functools.partial(_examined, rule=rule), group), strict=True
            ):
                if isinstance(found, Utterance):
                    utterances.append(found)
                    progress.update()
                elif found:
                    unscored[recording.source] = found
                else:
                    outside += 1
    summary = f"{len(utterances):,} of its {len(waiting):,} files"
    if outside:
        summary += f", after leaving out {outside:,} that do not last {rule.shortest:g} to {rule.longest:g} s"
    return Chosen(utterances, unscored, summary)
