"""Byte positions in uncompressed ArrayRecord files.

They are Riegeli files, in which a 24-byte block header interrupts the content at every multiple of 64 KiB.
"""

from collections.abc import Iterable

from audiolm_jax.files import Span

_BLOCK, _HEADER = 1 << 16, 24


def _position(offset: int) -> int:
    return offset + _HEADER * (offset // (_BLOCK - _HEADER) + 1)


def span(path: str, start: int, stop: int) -> Span:
    """The part of the file that holds content bytes `start` to `stop`."""
    return Span(path, _position(start), _position(stop - 1) + 1)


def without_block_headers(raw: bytes, position: int) -> bytes:
    """`raw` was read from `position` on."""
    view, first = memoryview(raw), -position % _BLOCK
    later = (view[at + _HEADER : at + _BLOCK] for at in range(first, len(raw), _BLOCK))
    return b"".join([view[:first], *later])


def offsets(file: bytes, parts: Iterable[bytes]) -> list[int]:
    """Where each part stands in the file's content. They must come in the order written."""
    content, found, at = without_block_headers(file, 0), [], 0
    for part in parts:
        found.append(content.index(part, at))
        at = found[-1] + len(part)
    return found
