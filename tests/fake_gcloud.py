"""Acts out `gcloud compute tpus` in the folder $FAKE_CLOUD. Workers are folders, and ssh is a local shell.

cloud.json holds the node and the request, and `fates`: the states that each new request will pass through.
A file `preempt` takes the node away, and one named `fail-<group>-<verb>` makes that call fail once.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT, WORKERS = Path(os.environ["FAKE_CLOUD"]), 2


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="+")
    for flag in (
        "project",
        "format",
        "node-id",
        "accelerator-type",
        "runtime-version",
        "command",
        "output-directory",
    ):
        parser.add_argument(f"--{flag}")
    for flag in ("quiet", "spot", "force", "reserved"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--worker", default="0")
    return parser.parse_args()


def homes(flags):
    folders = [ROOT / f"worker{n}" for n in range(WORKERS if flags.worker == "all" else 1)]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    return folders


def wipe():
    for home in ROOT.glob("worker*"):
        pid = home / "audiolm-launch/pid"
        if pid.exists() and not pid.with_name("status").exists():
            os.kill(int(pid.read_text()), signal.SIGKILL)
            subprocess.run(["flock", pid.with_name("lock"), "true"], check=True)
        shutil.rmtree(home)


def node(name, kind, state="READY"):
    return {
        "name": f"projects/p/locations/z/nodes/{name}",
        "state": state,
        "acceleratorType": kind,
        "networkEndpoints": [{}] * WORKERS,
    }


def queued_resources(cloud, flags, verb, name=None):
    request = cloud["request"]
    if verb == "create":
        if request or cloud["node"]:
            sys.exit("ERROR: ALREADY_EXISTS")
        cloud["request"] = {
            "name": f"projects/p/locations/z/queuedResources/{name}",
            "state": {"state": "ACCEPTED"},
        }
        cloud["ahead"], cloud["spec"] = cloud["fates"].pop(0), [flags.node_id, flags.accelerator_type]
    elif verb == "delete":
        if request["state"]["state"] in ("PROVISIONING", "SUSPENDING") or (cloud["node"] and not flags.force):
            sys.exit("ERROR: FAILED_PRECONDITION")
        wipe()
        cloud["request"] = cloud["node"] = None
    else:
        if request and cloud["ahead"]:
            state = cloud["ahead"].pop(0)
            request["state"] = {"state": state} | (
                {"failedData": {"error": {"message": "no capacity"}}} if state == "FAILED" else {}
            )
            cloud["node"] = node(*cloud["spec"]) if state == "ACTIVE" else None
        print(json.dumps([request] if request else []))


def tpu_vm(cloud, flags, verb, *names):
    if verb == "list":
        print(json.dumps([node("other", "v4-8"), *filter(None, [cloud["node"]])]))
    elif not cloud["node"] or cloud["node"]["state"] != "READY":
        sys.exit("ERROR: This TPU is not ready for SSH.")
    elif verb == "scp":
        for home in homes(flags):
            for source in names[:-1]:
                shutil.copy(source, home)
    else:
        for number, home in enumerate(homes(flags)):
            result = subprocess.run(
                ["bash", "-c", flags.command],
                cwd=home,
                env=os.environ | {"HOME": str(home)},
                capture_output=True,
                check=False,
            )
            output = (
                b"Warning: Permanently added 'tpu' to the list of known hosts.\r\n"
                + result.stdout
                + result.stderr
            )
            if flags.output_directory:
                Path(flags.output_directory, f"{number}.log").write_bytes(output)
            if result.returncode:
                sys.exit(output.decode())


def main():
    flags, cloud = parse(), json.loads((ROOT / "cloud.json").read_text())
    _, _, group, *rest = flags.words
    with (ROOT / "calls").open("a") as calls:
        print(json.dumps(sys.argv[3:]), file=calls)
    if (ROOT / "preempt").exists():
        wipe()
        (ROOT / "preempt").unlink()
        cloud["node"]["state"], cloud["ahead"] = "PREEMPTED", ["SUSPENDING", "SUSPENDED"]
    try:
        if (failure := ROOT / f"fail-{group}-{rest[0]}").exists():
            failure.unlink()
            sys.exit("ERROR: gcloud crashed (ConnectionError)")
        {"queued-resources": queued_resources, "tpu-vm": tpu_vm}[group](cloud, flags, *rest)
    finally:
        (ROOT / "draft").write_text(json.dumps(cloud))
        (ROOT / "draft").replace(ROOT / "cloud.json")


main()
