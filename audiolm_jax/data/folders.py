"""The recordings in a folder. Libri-Light and LibriSpeech are known by their names."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from audiolm_jax.data.recordings import AudioFile, Recording, role_of
from audiolm_jax.paths import Location

_AUDIO_SUFFIX = re.compile(
    r"\.(aac|aif[cf]?|amr|ape|au|caf|flac|m4[ab]|mk[av]|mov|mp[234]|og[ag]|"
    r"opus|rf64|sph|w64|wave?|webm|wma|wv)",
    re.IGNORECASE,
)
_LIBRISPEECH_STEM = re.compile(r"(\d+)-(\d+)-\d+")
_KNOWN_LAYOUT = re.compile(
    r"(?:.*/)?(?P<subset>small|medium|large|duplicate|(?:train|dev|test)-(?:clean|other)(?:-\d+)?)"
    r"/(?P<speaker>\d+)/[^/]+/[^/]+"
)


def _recording(root: Location, name: str, size: int, sidecars: Mapping[str, str]) -> Recording:
    relative = PurePosixPath(name)
    source = os.fsencode(name).decode(errors="backslashreplace")
    top = source.partition("/")[0] if "/" in source else None
    layout, utterance = _KNOWN_LAYOUT.fullmatch(name), _LIBRISPEECH_STEM.fullmatch(relative.stem)
    neighbours = [f"{relative.stem}.txt", f"{relative.stem}.json"]
    if utterance:
        neighbours.append(f"{utterance[1]}-{utterance[2]}.trans.txt")
    beside = (name.removesuffix(relative.name) + other for other in neighbours)
    found = (sidecars.get(other) or sidecars.get(other.casefold()) for other in beside)
    return AudioFile(
        source,
        size,
        speaker=utterance[1] if utterance else layout["speaker"] if layout else top,
        subset=layout["subset"] if layout else top,
        role=role_of(layout["subset"]) if layout else "train",
        path=root / name,
        neighbours=tuple(other.rpartition("/")[2] for other in found if other),
    )


def recordings(root: Location, listing: Mapping[str, int]) -> list[Recording]:
    texts = [name for name in listing if name.lower().endswith((".txt", ".json"))]
    sidecars = {name.casefold(): name for name in texts} | {name: name for name in texts}  # A.WAV has A.TXT
    return [
        _recording(root, name, size, sidecars)
        for name, size in listing.items()
        if _AUDIO_SUFFIX.fullmatch(os.path.splitext(name)[1])  # noqa: PTH122
    ]
