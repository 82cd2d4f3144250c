"""Run an audiolm command in several processes on this machine, and restart them all when one is lost."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from audiolm_jax import exits
from launch import restarts

_POLL, _GRACE, _SAVING_GRACE = 0.1, 2, 60  # seconds

Process = subprocess.Popen[bytes]


def _start(flags: argparse.Namespace) -> list[Process]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {
        "AUDIOLM_MULTIHOST": "1",
        "AUDIOLM_PROCESS_COUNT": str(flags.processes),
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_PLATFORMS": "cpu" if flags.cpu_devices else "cuda,cpu",  # so that a missing GPU is an error
    }
    processes = []
    for index in range(flags.processes):
        devices = (
            {"JAX_NUM_CPU_DEVICES": flags.cpu_devices}
            if flags.cpu_devices
            else {"JAX_LOCAL_DEVICE_IDS": index}
        )
        own = {name: str(value) for name, value in {"AUDIOLM_PROCESS_INDEX": index, **devices}.items()}
        command = [sys.executable, "-m", "audiolm_jax", *flags.command]
        # In a session of its own, so that Ctrl-C reaches it as the SIGTERM that it saves on.
        processes.append(subprocess.Popen(command, env=os.environ | shared | own, start_new_session=True))
    restarts.say(f"Started processes {' '.join(str(process.pid) for process in processes)}.")
    return processes


def _wait(processes: Sequence[Process]) -> list[int]:
    """The statuses of those that end by themselves. Once one has failed, the others would hang."""
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(statuses):
            grace = _SAVING_GRACE if exits.RESTART in statuses else _GRACE
            deadline = min(deadline, time.monotonic() + grace)
        time.sleep(_POLL)
    for process in processes:
        process.kill()
        process.wait()
    return [status for status in statuses if status is not None]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launch.local", description=__doc__)
    parser.add_argument("--processes", type=int, required=True, choices=range(1, 65), metavar="N")
    parser.add_argument(
        "--cpu-devices", type=int, metavar="N", help="virtual ones in each; default: one GPU each"
    )
    flags = restarts.parse(parser, arguments)
    policy, stopping = restarts.Restarts(flags.max_crashes), False
    processes: list[Process] = []

    def pass_on(*_: object) -> None:
        nonlocal stopping
        for process in processes:
            process.send_signal(signal.SIGKILL if stopping else signal.SIGTERM)
        stopping = True

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    while not stopping:
        processes = _start(flags)
        statuses = _wait(processes)
        if not (stopping and any(statuses)) and (status := policy.final_status(statuses)) is not None:
            return status
    return exits.RESTART


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
