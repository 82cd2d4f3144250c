"""What a download has had so far, kept so that a rerun need not fetch it again.

A published checksum covers the whole archive, and neither a hash nor a decompressor can be saved halfway. So
a rerun replays the archive's bytes from the start. Those that lie unchanged in an unpacked file are read from
there, and so a plain tar's journal holds little more than its headers.
"""

import json
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from audiolm_jax import atomic
from audiolm_jax.paths import Location


class Journal:
    """A series of parts, each with the raw bytes of a stretch and the files that fill the holes in them."""

    def __init__(self, folder: Location, out: Location) -> None:
        self._folder, self._out = folder, out
        self._parts = 0
        self.length = 0  # bytes of the archive that the parts stand for
        self.replayed = 0  # those of them that an earlier run fetched
        self._fresh = bytearray()  # those that came after them
        self._holes: list[tuple[int, int, str]] = []

    def _part(self, number: int) -> Location:
        return self._folder / f"{number:06d}.safetensors"

    def replay(self) -> Iterator[bytes]:
        """Ends early where an unpacked file is gone or has changed its size."""
        while self._part(self._parts).exists():
            part = safetensors.numpy.load(self._part(self._parts).read_bytes())
            raw, at, pieces = part["raw"].tobytes(), 0, []
            for place, size, name in json.loads(part["holes"].tobytes()):
                content = (self._out / name).read_bytes() if (self._out / name).exists() else None
                if content is None or len(content) != size:
                    return
                pieces += [raw[at:place], content]
                at = place
            pieces.append(raw[at:])
            self._parts, self.length = self._parts + 1, self.length + sum(map(len, pieces))
            self.replayed = self.length
            yield from pieces

    def append(self, chunk: bytes) -> None:
        self._fresh += chunk

    @property
    def end(self) -> int:
        return self.length + len(self._fresh)

    def lies_in(self, name: str, start: int, size: int) -> None:
        """Notes that those bytes of the archive are the content of an unpacked file."""
        self._holes.append((start - self.length, size, name))

    def commit(self, stop: int) -> None:
        """Writes a part up to byte `stop`. Every file that ends before it must be unpacked."""
        raw, holes, at = bytearray(), [], 0
        for start, size, name in self._holes:
            raw += self._fresh[at:start]
            holes.append((len(raw), size, name))
            at = start + size
        raw += self._fresh[at : stop - self.length]
        arrays = {
            "raw": np.frombuffer(raw, np.uint8),
            "holes": np.frombuffer(json.dumps(holes).encode(), np.uint8),
        }
        atomic.write_bytes(self._part(self._parts), safetensors.numpy.save(arrays))
        del self._fresh[: stop - self.length]
        self._parts, self.length, self._holes = self._parts + 1, stop, []
