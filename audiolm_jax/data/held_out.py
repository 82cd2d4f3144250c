"""Which recordings are held out."""

import collections
import hashlib
import math
from collections.abc import Mapping, Sequence

from audiolm_jax.data.recordings import Recording

_SHARE, _MOST_SECONDS = 0.05, 7200
_ENOUGH_SPEAKERS = 20


def choose(recordings: Sequence[Recording], lengths: Mapping[str, float]) -> list[bool]:
    """The corpus's own validation set. Or else whole speakers, or files if those are few, by their hashes."""
    own = [recording.role == "validation" for recording in recordings]
    if any(own) and not all(own):
        return own
    by_speaker = len({recording.speaker for recording in recordings}) >= _ENOUGH_SPEAKERS
    groups = [(by_speaker and recording.speaker) or recording.source for recording in recordings]
    seconds: dict[str, float] = collections.defaultdict(float)
    for group, recording in zip(groups, recordings, strict=True):
        seconds[group] += lengths[recording.source]
    # A group that is most of the corpus stays in training, as does the only one. So does a reader of
    # hundreds of hours, where there are smaller ones.
    longest = min(sum(seconds.values()) / 2, max(_MOST_SECONDS, min(seconds.values())))
    candidates = [group for group in seconds if seconds[group] <= longest]
    candidates.sort(key=lambda group: hashlib.sha256(group.encode()).digest())
    chosen, chosen_seconds = set(), 0.0
    for group in candidates[: math.ceil(_SHARE * len(seconds))]:
        if chosen_seconds < _MOST_SECONDS:
            chosen.add(group)
            chosen_seconds += seconds[group]
    return [group in chosen for group in groups]
