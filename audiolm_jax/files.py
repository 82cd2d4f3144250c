"""What works differently on a disk and in a bucket."""

import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fsspec.config

from audiolm_jax.paths import Location, cache_folder, in_bucket, resolved

# Another host's files would be missing from cached listings. epath, Orbax and TFDS go through gcsfs too.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False

_READS_IN_FLIGHT = 256


def _bucket_system() -> Any:
    return fsspec.filesystem("gcs")


def refusals() -> tuple[type[Exception], ...]:
    """What a disk or a bucket raises when it will not do as asked."""
    from gcsfs.retry import HttpError

    return OSError, HttpError


def missing_bucket(error: Exception) -> str | None:
    """The bucket that does not exist, if that is what `error` means. gcsfs gives only the call's address."""
    match = isinstance(error, FileNotFoundError) and re.search(r"(?:^|/v1/)b/([^/]+)/o$", str(error))
    return f"gs://{match[1]}" if match else None


def size(path: Location) -> int:
    """In bytes, and 0 for a file that is missing or a link that leads nowhere."""
    if not in_bucket(path):
        return Path(path).stat().st_size if path.exists() else 0
    try:
        return _bucket_system().size(str(path))
    except FileNotFoundError:
        return 0


def upload(source: Path, target: Location) -> None:
    """An object appears whole or not at all."""
    _bucket_system().put_file(str(source), str(target), consistency="md5")


def create(path: Location, content: bytes) -> None:
    """Raises FileExistsError for all but one of the processes that try."""
    if in_bucket(path):
        _bucket_system().pipe_file(str(path), content, mode="create")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("xb") as file:
            file.write(content)


def remove_folder(folder: Location) -> None:
    if in_bucket(folder):
        _bucket_system().rm(str(folder), recursive=True)
    else:
        shutil.rmtree(folder)


def move_folder(folder: Location, target: Location) -> None:
    if in_bucket(folder):
        _bucket_system().mv(str(folder), str(target), recursive=True)
    else:
        Path(folder).rename(target)


def local_copy(path: Location) -> Path:
    """A local file itself. An object is fetched into the user's cache, once for each content."""
    if not in_bucket(path):
        return Path(path)
    about = _bucket_system().info(str(path))
    copy = cache_folder("buckets") / hashlib.sha256(f"{path} {about['crc32c']}".encode()).hexdigest()
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as drafts:  # several processes may be at it
            _bucket_system().get_file(str(path), f"{drafts}/copy")
            Path(drafts, "copy").replace(copy)
    return copy


def _local_files(root: Path, leave_out: Location | None) -> Iterator[tuple[str, int]]:
    seen = {resolved(leave_out)} if leave_out else set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in names):
            yield path.relative_to(root).as_posix(), size(path)


def listing(root: Location, leave_out: Location | None = None) -> dict[str, int]:
    """The size of each file under `root` by its relative name, in one order wherever the folder lies.

    Hidden names are left out, and a folder that several links lead to counts once.
    """
    if in_bucket(root):
        found = _bucket_system().find(str(root), detail=True).items()
        sizes = {f"gs://{name}".removeprefix(f"{root}/"): about["size"] for name, about in found}
    else:
        sizes = dict(_local_files(Path(root), leave_out))
    shown = (name for name in sizes if "/." not in f"/{name}" and not name.endswith("/"))
    return {name: sizes[name] for name in sorted(shown, key=lambda name: name.split("/"))}


class Span(NamedTuple):
    path: str
    start: int
    stop: int


@functools.cache
def _store(bucket: str) -> Any:
    """TensorStore keeps hundreds of reads in flight without the interpreter, where gcsfs stops at 100."""
    import tensorstore

    context = {"gcs_request_concurrency": {"limit": _READS_IN_FLIGHT}}
    return tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket, "context": context}).result()


def _begin_read(span: Span) -> Any:
    bucket, _, key = span.path.removeprefix("gs://").partition("/")
    return _store(bucket).read(key, byte_range=slice(span.start, span.stop))


def _finish_read(span: Span, begun: Any) -> bytes:
    if begun is not None:
        try:
            return begun.result().value
        except ValueError as error:
            raise OSError(f"Cannot read {span.path}: {str(error).split(' [')[0]}") from error
    try:
        with open(span.path, "rb", buffering=0) as file:  # noqa: PTH123
            return os.pread(file.fileno(), span.stop - span.start, span.start)
    except FileNotFoundError:
        return b""


def read_spans(spans: Sequence[Span]) -> Iterator[bytes]:
    """Those in buckets are all asked for at once. A missing file reads as empty."""
    begun = [_begin_read(span) if in_bucket(span.path) else None for span in spans]
    return map(_finish_read, spans, begun, strict=True)
