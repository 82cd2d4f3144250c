"""Downloads an archive and unpacks it as it comes, into a folder or a bucket."""

import collections
import contextlib
import hashlib
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tqdm import tqdm

from audiolm_jax import atomic, files
from audiolm_jax.data import http_stream, unpacking
from audiolm_jax.data.archives import Archive
from audiolm_jax.data.corpus import DOWNLOADING
from audiolm_jax.data.journal import Journal
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket

log = logging.getLogger(__name__)

_DONE = ".downloaded"
_PART_BYTES = 1 << 28  # the most that a kill costs, beside one file
_WRITERS = 8


def _claim(out: Location, top: str) -> None:
    """Archives may share a folder, but none writes into one that a download did not make."""
    if not (mark := out / _DONE / "folders" / top).exists():
        if (out / top).exists():
            raise UserError(
                f"The download would write into {out / top}, which it did not make. Choose another --out."
            )
        atomic.write_text(mark, "")


def _unpack(archive: Archive, out: Location, journal: Journal, claimed: set[str]) -> str:
    """Returns the checksum of what came."""
    algorithm = archive.checksum.partition(":")[0]
    digest = hashlib.new(algorithm, usedforsecurity=False)
    progress = tqdm(desc=archive.name, unit="B", unit_scale=True, disable=None)

    def fetched() -> Iterator[bytes]:
        yield from journal.replay()
        if journal.length:
            log.info("Going on from byte %d of %s.", journal.replayed, archive.name)
        for chunk in http_stream.chunks(
            archive.url, journal.length, lambda size: setattr(progress, "total", size)
        ):
            journal.append(chunk)
            yield chunk

    def hashed() -> Iterator[bytes]:
        for chunk in fetched():
            digest.update(chunk)
            progress.update(len(chunk))
            yield chunk

    stream, writes = hashed(), list[Future[None]]()
    with progress, contextlib.closing(stream), ThreadPoolExecutor(_WRITERS) as pool:  # type: ignore[type-var]
        for name, content, offset in unpacking.members(stream, archive.kind):
            if name.startswith((DOWNLOADING, _DONE)):
                raise UserError(f"The archive holds {name!r}, a name that download keeps for itself.")
            if (top := name.partition("/")[0]) not in claimed:
                _claim(out, top)
                claimed.add(top)
            stop = journal.end if offset is None else offset + len(content)
            new, path = stop > journal.replayed, out / name
            if new or (offset is None and not path.exists()):
                writes.append(pool.submit(atomic.write_bytes, path, content))
            if new and offset is not None:
                journal.lies_in(name, offset, len(content))
            if stop - journal.length >= _PART_BYTES:
                while writes:
                    writes.pop().result()
                journal.commit(stop)
        collections.deque(stream, maxlen=0)  # the archive's own ending counts too
        for write in writes:
            write.result()
    return f"{algorithm}:{digest.hexdigest()}"


def _clear(work: Location) -> None:
    if work.exists():
        files.remove_folder(work)
    if not in_bucket(work) and work.parent.exists() and not any(work.parent.iterdir()):
        work.parent.rmdir()


def _fetch(archive: Archive, out: Location, work: Location) -> None:
    source, fresh, journal = work / "checksum", not work.exists(), Journal(work, out)
    if not (source.exists() and source.read_text() == archive.checksum):
        _clear(work)  # the journal of another archive, or of a damaged copy
    atomic.write_text(source, archive.checksum)
    claimed: set[str] = set()
    try:
        found = _unpack(archive, out, journal, claimed)
    except unpacking.DAMAGE as error:
        found = f"damaged ({str(error) or type(error).__name__})"
    except BaseException:
        if fresh and not claimed:  # nothing was unpacked, so `out` is as good as it was
            _clear(work)
        raise
    if found != archive.checksum:
        atomic.write_text(source, "failed")
        raise UserError(
            f"What came from {http_stream.shown(archive.url)} is {found}, not {archive.checksum}. The files "
            f"in {out} are not to be trusted; the same command starts again and replaces them."
        )


def download(archive: Archive, out: Location) -> None:
    """Until the checksum is found right, `out` is marked as unfinished, and is refused as a corpus."""
    label = archive.name.replace("/", "-")
    work, done = out / DOWNLOADING / label, out / _DONE / label
    if done.exists() and done.read_text() == archive.checksum:
        log.info("%s is in %s already.", archive.name, out)
    else:
        done.unlink(missing_ok=True)
        _fetch(archive, out, work)
        atomic.write_text(done, archive.checksum)
        log.info("Unpacked %s into %s, and its checksum is right.", archive.name, out)
    _clear(work)
