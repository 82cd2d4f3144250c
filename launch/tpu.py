"""Run an audiolm command on every worker of a Cloud TPU slice, through preemptions, until it ends."""

import argparse
import hashlib
import re
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from audiolm_jax import exits, slices
from audiolm_jax.errors import UserError
from launch import checkout, restarts
from launch.gcloud import WORKER_SCRIPT, DryRun, Gcloud, GcloudError
from launch.restarts import say
from launch.tpu_slice import SliceKeeper

_CHECK = "check"
_SAVING_SECONDS, _CRASHED_SECONDS = "120", "10"  # between SIGTERM and SIGKILL


class _Lost(Exception):
    """The slice is no longer there to run on."""


class _Busy(UserError):
    """The slice runs another command, so it must be left as it is."""


class _Launcher:
    def __init__(self, flags: argparse.Namespace, keeper: SliceKeeper, packed: Path) -> None:
        self._flags, self._keeper, self._cloud, self._packed = flags, keeper, keeper.cloud, packed
        self._label = hashlib.sha256("\0".join(flags.command).encode()).hexdigest()[:12]
        self.started = False

    def _follow(self, job: str, workers: int) -> list[int]:
        """Prints the workers' output until all have ended, or until a poll after one has failed."""
        failed = False
        while True:
            reports = self._cloud.poll()
            for worker, report in reports.items():
                for line in report.output.splitlines():
                    print(f"[{worker}] {line}", flush=True)
            ended = [r.status if r.job == job else 255 for r in reports.values() if r.status is not None]
            if len(ended) == workers and not any(ended):
                return ended
            if (any(ended) or len(reports) < workers) and not self._keeper.is_ready():
                raise _Lost
            if failed and any(ended):
                return ended
            if len(reports) < workers:
                say(f"{workers - len(reports)} of {workers} workers did not answer.")
            failed = any(ended)
            time.sleep(self._flags.poll_seconds)

    def _run(self, label: str, command: Sequence[str], workers: int) -> list[int]:
        job, self.started = f"{label}-{uuid.uuid4().hex[:8]}", True
        self._cloud.on_workers("start", job, *command)
        return self._follow(job, workers)

    def _attempt(self, node: Any) -> list[int]:
        """Joins the command if an earlier launcher left it running. Or else installs, checks and starts."""
        workers = len(node["networkEndpoints"])
        self._cloud.upload(WORKER_SCRIPT)
        if len(reports := self._cloud.poll()) < workers:
            raise GcloudError("Not every worker answered, so what they are running is unknown.")
        jobs = {report.job for report in reports.values() if report.status is None}
        if any(not job.startswith((self._label, _CHECK)) for job in jobs):
            raise _Busy(f"{self._cloud.name} is running another command. Choose another --name.")
        if not self.started and len(jobs) == 1 and min(jobs).startswith(self._label):
            say("The command is running already. Following it.")
            self.started = True
            return self._follow(min(jobs), workers)
        self._cloud.on_workers("stop", _CRASHED_SECONDS)
        say(f"Installing this checkout on {workers} workers.")
        self._cloud.upload(self._packed)
        self._cloud.on_workers("install")
        chips = (self._keeper.wanted or slices.parse(node.get("acceleratorType", "of this kind"))).chips
        check = ["check", "--platform=tpu", f"--devices={chips}", f"--writable={self._flags.bucket}"]
        statuses = self._run(_CHECK, check, workers)
        return statuses if any(statuses) else self._run(self._label, self._flags.command, workers)

    def supervise(self) -> int:
        policy = restarts.Restarts(self._flags.max_crashes)
        while True:
            try:
                statuses = self._attempt(self._keeper.acquire())
            except (_Lost, GcloudError) as error:
                if isinstance(error, _Lost) or not self._keeper.is_ready():
                    say("The slice was preempted or is under repair.")
                    continue
                say(str(error))
                statuses = [exits.CRASHED]
            if (status := policy.final_status(statuses)) is not None:
                return status

    def stop(self) -> None:
        try:
            if self.started and self._keeper.is_ready():
                self._cloud.on_workers("stop", _SAVING_SECONDS)
        except GcloudError as error:
            say(str(error))


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z][-a-z0-9]{0,49}", text):
        raise argparse.ArgumentTypeError("use up to 50 lower-case letters, digits and hyphens")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m launch.tpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--name", type=_name, required=True, help="of the slice to use, or to create")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's")
    parser.add_argument(
        "--bucket", required=True, metavar="gs://BUCKET", help="which every worker must reach"
    )
    parser.add_argument("--slice", help="such as v4-32, to request if there is none of that name")
    parser.add_argument("--spot", action="store_true", help="request a cheaper slice that may be preempted")
    parser.add_argument(
        "--create-flag", action="append", default=[], help="for the request, as in --create-flag=--reserved"
    )
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="a variable to pass on")
    parser.add_argument("--keep", action="store_true", help="leave a requested slice for the next command")
    parser.add_argument("--poll-seconds", type=float, default=30, help="default: 30")
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")
    return parser


def _keeper(flags: argparse.Namespace) -> SliceKeeper:
    wanted = slices.parse(flags.slice) if flags.slice else None
    if wanted and wanted.chip.platform != "tpu":
        raise UserError(f"{wanted.name} is no TPU. For GPUs, use launch/slurm.sh or launch.local.")
    if not flags.bucket.startswith("gs://"):
        raise UserError(f"--bucket must start with gs://, unlike {flags.bucket}.")
    if not flags.dry_run and not shutil.which("gcloud"):
        raise UserError("There is no gcloud on PATH. Install the Google Cloud CLI.")
    where = flags.name, flags.zone, flags.project
    cloud = DryRun(*where, exists=None if wanted else "v4-8") if flags.dry_run else Gcloud(*where)
    return SliceKeeper(cloud, wanted, ["--spot"] * flags.spot + flags.create_flag, flags.poll_seconds)


def _launch(flags: argparse.Namespace, folder: Path) -> int:
    """An error in the launcher itself, or the end of its terminal, leaves the command running."""
    keeper = _keeper(flags)
    launcher = _Launcher(flags, keeper, checkout.pack(folder, flags.env))
    try:
        status = launcher.supervise()
    except _Busy:
        raise
    except UserError as error:
        say(str(error))
        status = exits.REFUSED
    except KeyboardInterrupt:
        say("Stopping the command, which saves first.")
        status = 130
    if status:
        launcher.stop()
    if not flags.keep:
        keeper.release()
    elif keeper.reached:
        say(f"A slice that was requested here stays until: {keeper.delete_command()}")
    return status


def main(arguments: Sequence[str]) -> int:
    flags = restarts.parse(_parser(), arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _launch(flags, Path(folder))
    except UserError as error:
        say(str(error))
        return exits.REFUSED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
