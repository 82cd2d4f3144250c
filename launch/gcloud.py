"""One Cloud TPU slice, through the gcloud command."""

import base64
import contextlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from audiolm_jax.slices import Slice

WORKER_SCRIPT = Path(__file__).with_name("audiolm-worker.sh")
_REPORT = re.compile(r"^audiolm-worker (\S+) (running|\d+) (\S*)\s*$", re.MULTILINE)


class GcloudError(Exception):
    pass


class Report(NamedTuple):
    """A worker's answer to a poll."""

    job: str
    status: int | None  # None while it runs
    output: str  # since the last poll


class Gcloud:
    def __init__(self, name: str, zone: str, project: str | None) -> None:
        self.name = name
        self.request_name = f"{name}-audiolm"  # by which a later launcher knows the request for its own
        self._where = [f"--zone={zone}", *([f"--project={project}"] if project else []), "--quiet"]

    def command(self, *arguments: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *arguments, *self._where]

    def _run(self, *arguments: str) -> str:
        result = subprocess.run(self.command(*arguments), capture_output=True, text=True, check=False)
        if result.returncode:
            last_lines = "\n".join((result.stdout + result.stderr).strip().splitlines()[-20:])
            raise GcloudError(f"gcloud {' '.join(arguments[:2])} failed:\n{last_lines}")
        return result.stdout

    def _find(self, group: str, name: str) -> Any:
        """By listing, where a resource that is missing cannot be mistaken for a call that failed."""
        listed = json.loads(self._run(group, "list", "--format=json") or "[]")
        return next((each for each in listed if each["name"].rpartition("/")[2] == name), None)

    def node(self) -> Any:
        return self._find("tpu-vm", self.name)

    def request(self) -> Any:
        return self._find("queued-resources", self.request_name)

    def create(self, wanted: Slice, more_flags: Sequence[str]) -> None:
        kind = [f"--accelerator-type={wanted.name}", f"--runtime-version={wanted.chip.runtime}"]
        self._run(
            "queued-resources", "create", self.request_name, f"--node-id={self.name}", *kind, *more_flags
        )

    def delete(self) -> None:
        self._run("queued-resources", "delete", self.request_name, "--force")

    def upload(self, *files: Path) -> None:
        self._run("tpu-vm", "scp", *map(str, files), f"{self.name}:", "--worker=all")

    def on_workers(self, *words: str, flags: Sequence[str] = ()) -> None:
        """Runs the worker's script. The remote shell takes each word as text."""
        script = shlex.join(["bash", WORKER_SCRIPT.name, *words])
        self._run("tpu-vm", "ssh", self.name, "--worker=all", f"--command={script}", *flags)

    def poll(self) -> dict[int, Report]:
        """The reports of the workers that answered."""
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(GcloudError):
                self.on_workers("poll", flags=[f"--output-directory={folder}"])
            found = {
                int(log.stem): _REPORT.search(log.read_text(errors="replace"))
                for log in Path(folder).iterdir()
            }
        return {
            worker: Report(
                m[1],
                None if m[2] == "running" else int(m[2]),
                base64.b64decode(m[3]).decode(errors="replace"),
            )
            for worker, m in sorted(found.items())
            if m
        }


class DryRun(Gcloud):
    """Prints each command, and answers as if all went well. Without `exists`, the slice must be requested."""

    def __init__(self, name: str, zone: str, project: str | None, exists: str | None) -> None:
        super().__init__(name, zone, project)
        self._kind, self._requested, self._job = exists, False, "none"

    def _run(self, *arguments: str) -> str:
        print(shlex.join(self.command(*arguments)))
        return ""

    def node(self) -> Any:
        super().node()
        return self._kind and {"state": "READY", "acceleratorType": self._kind, "networkEndpoints": [{}]}

    def request(self) -> Any:
        super().request()
        return {"state": {"state": "ACTIVE"}} if self._requested else None

    def create(self, wanted: Slice, more_flags: Sequence[str]) -> None:
        super().create(wanted, more_flags)
        self._kind, self._requested = wanted.name, True

    def delete(self) -> None:
        super().delete()
        self._kind, self._requested = None, False

    def on_workers(self, *words: str, flags: Sequence[str] = ()) -> None:
        super().on_workers(*words, flags=flags)
        self._job = words[1] if words[0] == "start" else self._job

    def poll(self) -> dict[int, Report]:
        super().poll()
        return {0: Report(self._job, 0, "")}
