"""Keeps two jobs out of one directory.

The holder of the highest-numbered lease file owns it, and rewrites that file every few seconds. A newcomer
that sees no change for the holder's whole term creates the next number, which only one can. No clocks are
compared.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from audiolm_jax import atomic, exits, files, hosts
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

log = logging.getLogger(__name__)

_PREFIX = ".lease-"
_BEATS_A_TERM = 6
SHORT_TERM, LONGEST_TERM = 10, 45  # seconds


def _read(folder: Location) -> dict[int, list[str]]:
    """By number, each lease's holder, token, term and beat. One that is being created has no lines yet."""
    leases = {}
    for path in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):
            leases[int(path.name.removeprefix(_PREFIX))] = path.read_text().splitlines()
    return leases


def _wait_out(folder: Location) -> dict[int, list[str]]:
    """Returns the leases that are left, once their holders are seen to be dead."""
    if not (first := _read(folder)):
        return {}
    holder, _, term, _ = first[max(first)] or ("another job", "", str(LONGEST_TERM), "")
    log.info("%s is leased to %s. Waiting up to %s s to see whether that job is alive.", folder, holder, term)
    deadline = time.monotonic() + float(term)
    while time.monotonic() < deadline:
        time.sleep(float(term) / (2 * _BEATS_A_TERM))
        if not (now := _read(folder)):
            return {}
        if now != first:
            raise UserError(f"{folder} is in use by {holder}. Stop that job, or choose another directory.")
    return first


def _renew(path: Location, lines: list[str], term: float, released: threading.Event) -> None:
    for beat in itertools.count(1):
        if released.wait(term / _BEATS_A_TERM):
            return
        try:
            leases = _read(path.parent)
            # One that has not been renewed yet may be a newcomer's, who is about to back off.
            renewed = [number for number, other in leases.items() if other[3:] > ["0"] or other[:3] == lines]
            if not renewed or leases[max(renewed)][:3] != lines:
                log.error("This job no longer holds the lease on %s, so it stops unsaved.", path.parent)
                os._exit(exits.REFUSED)
            atomic.write_text(path, "\n".join([*lines, str(beat)]))
        except files.refusals() as error:
            log.warning("Could not renew the lease on %s: %s", path.parent, error)


@contextlib.contextmanager
def held(folder: Location, term: float) -> Iterator[None]:
    """`term` is the seconds for which others must wait if this process is killed."""
    dead = _wait_out(folder)
    own = max(dead, default=0) + 1
    path, lost_race = folder / f"{_PREFIX}{own}", f"Another job has just started in {folder}. Choose another."
    lines = [f"process {os.getpid()} on {socket.gethostname()}", uuid.uuid4().hex, f"{term:g}"]
    try:
        files.create(path, "\n".join([*lines, "0"]).encode())
    except FileExistsError as error:
        raise UserError(lost_race) from error
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(path, lines, term, released), daemon=True)
    if any(number != own and dead.get(number) != other for number, other in _read(folder).items()):
        path.unlink()
        raise UserError(lost_race)
    renewer.start()
    try:
        for number in dead:
            (folder / f"{_PREFIX}{number}").unlink(missing_ok=True)
        yield
    finally:
        released.set()
        renewer.join()
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def held_by_all(folder: Location, term: float | None = None) -> Iterator[None]:
    """For a job on any number of hosts, each of which must enter it."""
    hosts.require_shared(folder)
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(held(folder, term or SHORT_TERM)))
        yield
