"""A file on the web as a stream that outlives dropped connections."""

import logging
import time
import urllib.parse
from collections.abc import Callable, Iterator

import requests

from audiolm_jax.errors import UserError

log = logging.getLogger(__name__)

_CHUNK, _TIMEOUT = 1 << 20, 60  # bytes, seconds
_WAITS = (0, 1, 2, 5, 10, 30, 60)  # seconds before each new try, while none of them gets further
_PASSING = (408, 429)  # and every status from 500 on


def shown(url: str) -> str:
    """Without a password or a signed query, which must not reach a log."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _from(url: str, start: int, on_size: Callable[[int], object]) -> Iterator[bytes]:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if response.status_code == requests.codes.range_not_satisfiable:  # nothing was left
            return
        if not response.ok and response.status_code < 500 and response.status_code not in _PASSING:
            raise UserError(
                f"{shown(url)} answers {response.status_code} {response.reason}. Try a mirror, with --url."
            )
        response.raise_for_status()
        unwanted = 0 if response.status_code == requests.codes.partial_content else start  # it has no ranges
        if "Content-Length" in response.headers:
            on_size(start - unwanted + int(response.headers["Content-Length"]))
        for chunk in response.iter_content(_CHUNK):
            if len(chunk) > unwanted:
                yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def chunks(url: str, start: int, on_size: Callable[[int], object]) -> Iterator[bytes]:
    """From byte `start` on. `on_size` hears the whole file's."""
    waits = iter(_WAITS)
    while True:
        try:
            for chunk in _from(url, start, on_size):
                start, waits = start + len(chunk), iter(_WAITS)
                yield chunk
            return
        except requests.RequestException as error:
            if (wait := next(waits, None)) is None:
                cause = type(error).__name__ if error.response is None else error.response.status_code
                raise OSError(
                    f"Cannot download {shown(url)} ({cause}). The same command goes on from here."
                ) from None
            log.warning("The download broke off at byte %d (%s). Trying again.", start, type(error).__name__)
            time.sleep(wait)
