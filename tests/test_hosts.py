"""Real processes under the local launcher."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from builders import ROOT, in_new_process, slow, train_command, weights, with_faults

from audiolm_jax import exits
from audiolm_jax.cli.main import execute
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.generation.parts import Parts
from audiolm_jax.layers.weights import weights_of
from audiolm_jax.storage import checkpoints
from audiolm_jax.storage.records import Records
from audiolm_jax.training import logs

BATCH = 16


def launch(processes, devices, *command, status=0, **faults):
    flags = [f"--processes={processes}", f"--cpu-devices={devices}", "--max-crashes=1"]
    line = [sys.executable, "-m", "launch.local", *flags, "--", *command, "--import_module=faults"]
    result = subprocess.run(
        line, cwd=ROOT, env=with_faults(**faults), capture_output=True, text=True, check=False, timeout=600
    )
    assert result.returncode == status, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def command(records_dir):
    def flags(model_dir, steps, **settings):
        settings = {
            "checkpoint_period": 3,
            "eval_period": 2,
            "log_period": 1,
            "eval_examples": 5,
            "lease_seconds": 2,
        } | settings
        more = [f"--gin.TrainerConfig.{name}={x}" for name, x in settings.items()]
        # The schedule must not depend on the number of steps, which these tests raise.
        fixed = [
            "--gin.OptimizerConfig.factors=constant",
            "--gin.LEARNING_RATE=1e-3",  # with no warm-up, Adam soon magnifies rounding at a higher one
            "--gin.StageConfig.crop_seconds=0.4",
            f"--gin.BATCH_SIZE={BATCH}",
        ]
        return train_command("coarse", records_dir, model_dir, steps, *fixed, *more)

    return flags


MIXED = {"fsdp_size": 4, "num_partitions": 2}


@pytest.fixture(scope="module", params=[2, slow(4)])
def hosts(request):
    return request.param


@pytest.fixture(scope="module")
def many_hosts(command, hosts, tmp_path_factory):
    model_dir, notes = (tmp_path_factory.mktemp(name) for name in ("many", "notes"))
    launch(hosts, 4, *command(model_dir, 8, **MIXED), NOTE_DRAWS=notes)
    return model_dir, notes


@pytest.fixture(scope="module")
def one_device(command, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("one")
    execute(command(model_dir, 14))
    return {row["step"]: row for row in logs.read_metrics(model_dir)}


def assert_like_one_device(model_dir, one_device, steps):
    rows = logs.read_metrics(model_dir)
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    for row in rows:
        for key in row.keys() & one_device[row["step"]].keys() & {"loss", "eval/loss"}:
            assert row[key] == pytest.approx(one_device[row["step"]][key], abs=1e-5)
    assert "eval/loss" in rows[-1]


def test_each_host_reads_its_own_rows_and_all_give_one_device_s_losses(
    many_hosts, hosts, one_device, records_dir
):
    model_dir, notes = many_hosts
    drawn = [
        [x for line in path.read_text().splitlines() for x in json.loads(line)] for path in notes.iterdir()
    ]
    assert [len(indices) for indices in drawn] == [8 * BATCH // hosts] * hosts
    assert sorted(np.concatenate(drawn)) == list(range(8 * BATCH))
    # Five held-out examples leave at least one host with none.
    assert len(Task(Records(records_dir), TaskConfig("coarse", crop_seconds=0.4)).tiles("validation", 5)) == 5
    assert_like_one_device(model_dir, one_device, 8)


@pytest.mark.slow
def test_a_run_that_loses_a_process_ends_on_the_same_bits(command, many_hosts, hosts, tmp_path):
    output = launch(
        hosts, 4, *command(tmp_path / "m", 8, **MIXED), SIGNAL_ONCE=f"1 7 SIGKILL {tmp_path / 'done'}"
    )
    assert output.count("Started processes") == 2
    assert "from step 3 on" in output or "from step 6 on" in output  # the save at 6 may not have ended
    for item in ("weights", "optimizer"):
        np.testing.assert_equal(
            *(checkpoints.find(folder, 8).read(item) for folder in (tmp_path / "m", many_hosts[0]))
        )


def test_its_checkpoint_goes_on_with_two_hosts_through_a_sigterm_then_on_one_device(
    command, many_hosts, one_device, tmp_path
):
    model_dir = shutil.copytree(many_hosts[0], tmp_path / "m")
    output = launch(
        2, 1, *command(model_dir, 12, sample_period=12), SIGNAL_ONCE=f"1 9 SIGTERM {tmp_path / 'done'}"
    )
    assert output.count("Stopped on SIGTERM, with step 10 saved") == 2
    assert "from step 10 on 2 x cpu in 2 processes" in output
    assert any(model_dir.glob("samples/events.*"))
    execute(command(model_dir, 14))
    assert_like_one_device(model_dir, one_device, 14)
    execute(["export", str(many_hosts[0]), f"--out={tmp_path / 'bundle'}"])
    best = checkpoints.best(many_hosts[0]).read("weights")
    np.testing.assert_equal(weights_of(Parts(tmp_path / "bundle").stage("coarse")), best)


@pytest.mark.slow
def test_one_held_out_example_over_two_hosts_counts_once_with_every_path_in_a_bucket(
    command, bucket, tmp_path
):
    launch(2, 1, *command(bucket / "m", 2, eval_examples=1))
    execute(command(tmp_path, 2, eval_examples=1))
    assert_like_one_device(bucket / "m", {row["step"]: row for row in logs.read_metrics(tmp_path)}, 2)
    launch(2, 1, "export", str(bucket / "m"), f"--out={bucket / 'bundle'}")  # on the first host alone
    np.testing.assert_equal(weights_of(Parts(bucket / "bundle").stage("coarse")), weights(bucket / "m"))


def test_hosts_and_their_devices_share_out_the_shards(
    corpus_dir, semantic_dir, codec_dir, records_dir, tmp_path
):
    flags = [f"--audio={corpus_dir}", f"--semantic={semantic_dir}", f"--codec={codec_dir}", "--levels=6"]
    launch(
        2,
        2,
        "tokenize",
        *flags,
        "--least-fidelity=0",
        f"--out={tmp_path / 'r'}",
        SHARD_BYTES=1,
        NOTE_SHARDS=tmp_path,
    )
    places = [path.read_text().split() for path in tmp_path.glob("*.json")]
    assert sorted(host for host, _ in places) == list("00011")
    assert len({device for _, device in places}) == 4
    for name in ("semantic", "acoustic"):
        np.testing.assert_equal(
            *(
                [Records(r).tokens(name, "train", at) for at in range(4)]
                for r in (tmp_path / "r", records_dir)
            )
        )


def test_a_folder_that_the_hosts_do_not_share_is_refused_and_not_retried(tmp_path):
    output = launch(
        2,
        1,
        "check",
        "--platform=cpu",
        "--devices=2",
        "--writable=m",
        status=exits.REFUSED,
        OWN_FOLDER=tmp_path,
    )
    assert "does not see what host" in output
    assert output.count("Started processes") == 1


def test_the_wrong_devices_are_refused():
    result = in_new_process(
        "check", "--platform=tpu", "--devices=16", env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert (result.returncode, result.stderr) == (
        exits.REFUSED,
        "audiolm: JAX sees 1 x cpu, and not the expected 16 x tpu.\n",
    )
