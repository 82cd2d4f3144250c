"""The files of a tar or zip archive that arrives as a stream."""

import io
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import stream_unzip

from audiolm_jax.errors import UserError

DAMAGE = (tarfile.TarError, stream_unzip.UnzipError, zlib.error, EOFError)
_LARGEST = 4 << 30  # bytes; a file passes through memory


class Member(NamedTuple):
    name: str
    content: bytes
    offset: int | None  # where the archive holds the content unchanged, if it does


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _inside(name: str, size: int | None) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in name:
        raise UserError(f"The archive holds {name!r}, which would land outside the folder. Use another copy.")
    if (size or 0) > _LARGEST:
        raise UserError(
            f"The archive holds {name!r}, which is larger than the limit of {_LARGEST >> 30} GiB."
        )
    return path.as_posix()


def _tar(chunks: Iterator[bytes], compressed: bool) -> Iterator[Member]:
    mode: Any = "r|gz" if compressed else "r|"
    with tarfile.open(fileobj=_Reader(chunks), mode=mode, bufsize=1 << 16) as archive:
        for entry in archive:
            if entry.isdir():
                continue
            name = _inside(entry.name, entry.size)
            if not entry.isreg() or entry.issparse():
                raise UserError(
                    f"The archive holds {name!r}, which is a link or no plain file. Use another copy."
                )
            file: Any = archive.extractfile(entry)
            yield Member(name, file.read(), None if compressed else entry.offset_data)


def _zip(chunks: Iterator[bytes]) -> Iterator[Member]:
    for raw_name, size, pieces in stream_unzip.stream_unzip(chunks):
        name, content = raw_name.decode(errors="replace"), bytearray()
        _inside(name, size)
        for piece in pieces:  # a header need not state the size
            content += piece
            _inside(name, len(content))
        if not name.endswith("/"):
            yield Member(_inside(name, size), bytes(content), None)


def members(chunks: Iterator[bytes], kind: str) -> Iterator[Member]:
    """Refuses a link, and any name that leads out of the folder."""
    return _zip(chunks) if kind == "zip" else _tar(chunks, compressed=kind == "tar.gz")
