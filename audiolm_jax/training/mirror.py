"""A local folder for files that grow, since objects in a bucket cannot."""

import logging
import tempfile
import threading
from pathlib import Path

from audiolm_jax import atomic, files
from audiolm_jax.paths import Location, in_bucket

log = logging.getLogger(__name__)

_PERIOD = 15  # seconds


class Mirror:
    """Write in `folder`. It is the target itself, or for a bucket a copy that is uploaded as it changes."""

    def __init__(self, target: Location) -> None:
        self._target, self._staging = target, tempfile.TemporaryDirectory() if in_bucket(target) else None
        self.folder = Path(self._staging.name if self._staging else target)
        self._sent: dict[str, int] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_up, daemon=True).start()

    def _keep_up(self) -> None:
        while not self._closed.wait(_PERIOD):
            try:
                self.upload()
            except files.refusals() as error:
                log.warning("Could not upload the logs to %s yet: %s", self._target, error)

    def upload(self) -> None:
        with self._lock:
            for name, size in files.listing(self.folder).items() if self._staging else ():
                if self._sent.get(name) != size:
                    atomic.write_bytes(self._target / name, (self.folder / name).read_bytes())
                    self._sent[name] = size

    def close(self) -> None:
        self._closed.set()
        self.upload()
        if self._staging:
            self._staging.cleanup()
