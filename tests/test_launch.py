"""The Cloud TPU launcher against a fake gcloud, with the real worker script; and Slurm's and GKE's files."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import yaml
from builders import ROOT

from audiolm_jax import exits
from audiolm_jax.cli.main import execute

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' script needs GNU tools")

AWKWARD = [
    "--gin.MODEL_DIR=gs://b/a  b",
    "--gin_bindings=X = '$(touch hacked)'; `touch hacked`",
    '"$HOME" \\ *\nü',
    "",
]
GRANTED = ["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]

# The first stands in for pip and uv. It installs the second, whose nth start runs the nth line of `script`.
PYTHON = (
    """mkdir -p tools/bin venv/bin; ln -sf /bin/true tools/bin/uv; cp "$FAKE_CLOUD/bin/audiolm" venv/bin"""
)
AUDIOLM = """
worker=${HOME##*worker}
printf '%s\\0' "$@" >"$FAKE_CLOUD/$1.$worker"
test -f pyproject.toml -a "$JAX_PLATFORMS $AUDIOLM_MULTIHOST" = 'tpu,cpu 1' || exit 2
[ "$1" != check ] || exit "${CHECK_STATUS:-0}"
echo >>"$FAKE_CLOUD/starts.$worker"
trap 'touch "$FAKE_CLOUD/saved.$worker"; exit 75' TERM
stay() { while [ ! -e "$FAKE_CLOUD/finish" ]; do sleep 0.05; done; }
eval "$(sed -n "$(wc -l <"$FAKE_CLOUD/starts.$worker")p" "$FAKE_CLOUD/script")"
"""


class Cloud:
    def __init__(self, root):
        self.root = root
        (root / "bin").mkdir()
        gcloud = f'exec {shlex.join([sys.executable, "-S", str(ROOT / "tests/fake_gcloud.py")])} "$@"'
        for name, text in {"gcloud": gcloud, "python3": PYTHON, "audiolm": AUDIOLM}.items():
            self.program(name, text)
        self.env = os.environ | {"FAKE_CLOUD": str(root), "PATH": f"{root / 'bin'}:{os.environ['PATH']}"}

    def program(self, name, text):
        (self.root / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (self.root / "bin" / name).chmod(0o755)

    def set_up(self, script=("true",), fates=(GRANTED,), node=None):
        (self.root / "script").write_text("\n".join(script))
        about = node and {
            "name": "nodes/mine",
            "state": node,
            "acceleratorType": "v5p-16",
            "networkEndpoints": [{}, {}],
        }
        (self.root / "cloud.json").write_text(json.dumps({"node": about, "request": None, "fates": fates}))

    def start(self, *flags, command=("train",), **env):
        fixed = ["--name=mine", "--zone=z", "--bucket=gs://b", "--poll-seconds=0.05"]
        line = [sys.executable, "-m", "launch.tpu", *fixed, *flags, "--", *command]
        return subprocess.Popen(
            line, cwd=ROOT, env=self.env | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def launch(self, *flags, status=0, **options):
        return self.end(self.start(*flags, **options), status)

    def end(self, process, status):
        output, _ = process.communicate(timeout=120)
        assert process.returncode == status, output
        return output

    def calls(self, verb):
        return [
            call
            for call in map(json.loads, (self.root / "calls").read_text().splitlines())
            if call[1] == verb
        ]

    def given(self, name, worker=0):
        return (self.root / f"{name}.{worker}").read_text().split("\0")[:-1]

    def starts(self):
        return [len(path.read_text()) for path in sorted(self.root.glob("starts.*"))]

    def wait_until_running(self):
        deadline = time.monotonic() + 60
        while self.starts() != [1, 1]:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def left(self):
        state = json.loads((self.root / "cloud.json").read_text())
        return [name for name in ("request", "node") if state[name]]


@pytest.fixture
def cloud(tmp_path):
    yield Cloud(tmp_path)
    (tmp_path / "finish").touch()


def test_it_requests_checks_runs_on_every_worker_and_deletes(cloud):
    cloud.set_up(script=['echo "hello $SECRET"; echo "ü" >&2'])
    secret = "s3cret '$x"
    output = cloud.launch(
        "--slice=v4-16", "--spot", "--env=SECRET", command=["audiolm", "train", *AWKWARD], SECRET=secret
    )
    (create,) = cloud.calls("create")
    assert {
        "--spot",
        "--accelerator-type=v4-16",
        "--runtime-version=tpu-ubuntu2204-base",
        "--node-id=mine",
    } <= set(create)
    for worker in range(2):
        assert cloud.given("check", worker) == ["check", "--platform=tpu", "--devices=8", "--writable=gs://b"]
        assert cloud.given("train", worker) == ["train", *AWKWARD]
        assert output.count(f"[{worker}] hello {secret}\n") == output.count(f"[{worker}] ü\n") == 1
    assert "s3cret" not in (cloud.root / "calls").read_text()
    assert cloud.left() == []


def test_it_removes_its_dead_requests_and_goes_on_after_preemption(cloud):
    cloud.set_up(
        ['[ $worker = 0 ] || touch "$FAKE_CLOUD/preempt"; stay', "true"], fates=[["FAILED"], GRANTED, GRANTED]
    )
    output = cloud.launch("--slice=v5e-8", "--max-crashes=0")
    assert (len(cloud.calls("create")), len(cloud.calls("delete")), cloud.starts(), cloud.left()) == (
        3,
        3,
        [2, 2],
        [],
    )
    assert "no capacity" in output


def test_requests_that_keep_failing_end_it(cloud):
    cloud.set_up(fates=[["PROVISIONING", "FAILED"]] * 3)
    assert "3 requests failed, the last with: no capacity" in cloud.launch(
        "--slice=v4-16", status=exits.REFUSED
    )
    assert cloud.left() == []


def test_one_lost_worker_restarts_all_on_a_slice_that_it_leaves_alone(cloud):
    script = [
        "[ $worker = 0 ] || kill -KILL $$; stay",
        'touch "$FAKE_CLOUD"/fail-tpu-vm-{ssh,list}; exit 75',
        "true",
    ]
    cloud.set_up(script, node="READY")
    cloud.launch("--max-crashes=2")
    assert (cloud.starts(), cloud.left(), cloud.calls("create"), cloud.calls("delete")) == (
        [3, 3],
        ["node"],
        [],
        [],
    )
    assert "--devices=8" in cloud.given("check")


@pytest.mark.parametrize(
    ("script", "env", "status", "starts"),
    [
        (["[ $worker = 0 ] || exit 2; stay"], {}, exits.REFUSED, [1, 1]),
        (["exit 1"] * 2, {}, exits.CRASHED, [2, 2]),
        (["true"], {"CHECK_STATUS": "2"}, exits.REFUSED, []),
    ],
)
def test_a_refusal_or_too_many_crashes_end_it_and_free_the_slice(cloud, script, env, status, starts):
    cloud.set_up(script)
    cloud.launch("--slice=v4-16", "--max-crashes=1", status=status, **env)
    assert (cloud.starts(), cloud.left()) == (starts, [])


@pytest.mark.parametrize(
    ("node", "cause"), [(None, "Give --slice"), ("PREEMPTED", "not the launcher's to delete")]
)
def test_it_neither_requests_unasked_nor_deletes_what_is_not_its_own(cloud, node, cause):
    cloud.set_up(node=node)
    assert cause in cloud.launch(status=exits.REFUSED)
    assert cloud.calls("create") == cloud.calls("delete") == []


def test_a_signal_lets_the_command_save_and_frees_the_slice(cloud):
    cloud.set_up(["stay"])
    launcher = cloud.start("--slice=v4-16")
    cloud.wait_until_running()
    launcher.send_signal(signal.SIGTERM)
    cloud.end(launcher, 130)
    assert (len(list(cloud.root.glob("saved.*"))), cloud.left()) == (2, [])


def test_a_command_outlives_its_launcher_and_only_the_same_one_takes_it_over(cloud):
    cloud.set_up(["stay"])
    launcher = cloud.start("--slice=v4-16")
    cloud.wait_until_running()
    launcher.kill()
    cloud.end(launcher, -signal.SIGKILL)
    assert "running another command" in cloud.launch(
        "--slice=v4-16", command=["export"], status=exits.REFUSED
    )
    launcher = cloud.start("--slice=v4-16")
    assert "running already" in launcher.stdout.readline()
    (cloud.root / "finish").touch()
    cloud.end(launcher, 0)
    assert (cloud.starts(), cloud.left()) == ([1, 1], [])


def test_a_dry_run_prints_the_commands_of_a_real_one_and_runs_none(cloud):
    cloud.set_up()
    printed = cloud.launch("--slice=v4-16", "--dry-run", command=["train", "a b"])
    assert not (cloud.root / "calls").exists()
    cloud.launch("--slice=v4-16", command=["train", "a b"])

    def kinds(calls):
        return {
            (*call[:2], *(word.split()[2] for word in call if word.startswith("--command"))) for call in calls
        }

    dry = [shlex.split(line)[3:] for line in printed.splitlines() if line.startswith("gcloud ")]
    assert kinds(dry) == kinds(map(json.loads, (cloud.root / "calls").read_text().splitlines()))
    assert cloud.calls("create")[0] in dry


@pytest.mark.parametrize(
    ("statuses", "status", "requeued"),
    [([0], 0, False), ([2], 2, False), ([70, 75], 0, True), ([70] * 3, 70, False)],
)
def test_slurm_checks_retries_and_requeues(cloud, statuses, status, requeued):
    (cloud.root / "script").write_text("\n".join(map(str, statuses)))
    cloud.program("scontrol", 'echo "$@"')
    cloud.program(
        "srun",
        """shift 2; cd "$FAKE_CLOUD"; printf '%s\\0' "$@" >"$1.0"; [ "$1" != check ] || exit 0
        echo >>starts.0; exit "$(sed -n "$(wc -l <starts.0)p" script)" """,
    )
    env = cloud.env | {"SLURM_NTASKS": "16", "SLURM_JOB_ID": "7"}
    result = subprocess.run(
        ["bash", ROOT / "launch/slurm.sh", "train", *AWKWARD],
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout, cloud.starts()) == (
        status,
        "requeue 7\n" * requeued,
        [len(statuses)],
    )
    assert (cloud.given("check")[-1], cloud.given("train")) == ("--devices=16", ["train", *AWKWARD])


def test_the_jobset_asks_for_the_chips_that_it_checks_and_gives_a_valid_job(monkeypatch):
    text = (ROOT / "launch/jobset.yaml").read_text().replace("BUCKET", "bucket")
    job = yaml.safe_load(text)["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert (
        f"--devices={job['parallelism'] * container['resources']['limits']['google.com/tpu']} "
        in container["command"][2]
    )
    assert job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == [exits.REFUSED]
    jobs = []
    monkeypatch.setattr("audiolm_jax.pipeline.train.train", lambda job, _: jobs.append(job))
    execute(container["args"])
    assert (str(jobs[0].model_dir), jobs[0].trainer.train_steps) == ("gs://bucket/models/coarse", 1_000_000)
