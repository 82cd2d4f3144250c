"""A run that is stopped, killed or poisoned ends where an undisturbed one does, or says why not."""

import contextlib
import json
import logging
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest
from builders import in_new_process, train_command, weights, with_faults

from audiolm_jax import atomic, exits, files
from audiolm_jax.cli.main import execute
from audiolm_jax.data.tasks import Task
from audiolm_jax.errors import UserError
from audiolm_jax.models.losses import Total
from audiolm_jax.models.stage import Stage
from audiolm_jax.storage import checkpoint_writer, checkpoints, lease
from audiolm_jax.training import logs, stopping, trainer

SETTINGS = {"checkpoint_period": 5, "eval_period": 4, "log_period": 1, "lease_seconds": 1}


@pytest.fixture(scope="module")
def command(records_dir):
    def flags(model_dir, steps=10, **settings):
        more = (f"--gin.TrainerConfig.{name}={x}" for name, x in (SETTINGS | settings).items())
        return train_command(
            "coarse", records_dir, model_dir, steps, "--gin.StageConfig.crop_seconds=0.4", *more
        )

    return flags


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("undisturbed")
    execute(command(model_dir))
    return model_dir


def losses(model_dir):
    return [(row["step"], row["loss"]) for row in logs.read_metrics(model_dir)]


def assert_same_run(model_dir, undisturbed):
    np.testing.assert_equal(weights(model_dir), weights(undisturbed))
    assert losses(model_dir) == losses(undisturbed)
    assert not list(model_dir.glob(".*"))


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (Stage, "loss", 1, 1),  # while the step is compiled
        (logs.RunLog, "before_step", 3, 3),
        (trainer._Loop, "_on_devices", 6, 4),  # between two batches of an evaluation
        (checkpoint_writer.Writer, "save", 1, 5),
    ],
)
def test_sigterm_saves_and_the_rest_is_as_if_unbroken(
    command, undisturbed, tmp_path, monkeypatch, owner, method, call, saved
):
    original, calls, draws, drawn = getattr(owner, method), [], Task.draws, []

    def interrupted(*arguments):
        calls.append(0)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(exits.Preempted):
        execute(command(tmp_path))
    assert checkpoints.latest(tmp_path).step == saved
    monkeypatch.setattr(Task, "draws", lambda *arguments: drawn.extend(arguments[-1]) or draws(*arguments))
    execute(command(tmp_path))
    assert drawn == list(range(4 * saved, 4 * 10))
    assert_same_run(tmp_path, undisturbed)


def test_sigkill_in_mid_save_costs_only_the_steps_since_the_last(command, undisturbed, anywhere):
    flags = command(anywhere, eval_period=5)
    killed = in_new_process(*flags, "--import_module=faults", env=with_faults(KILL_IN_SAVE=10))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (checkpoints.latest(anywhere).step, len(list(anywhere.glob("checkpoint_10*")))) == (5, 1)
    others = [anywhere / name / "mine.txt" for name in ("samples", "bundle", "checkpoint_best")]
    for path in others:
        atomic.write_text(path, "")
    execute(flags)
    assert_same_run(anywhere, undisturbed)
    assert all(path.exists() for path in others)
    assert sorted(path.name for path in anywhere.glob("checkpoint_[0-9]*")) == [
        "checkpoint_10",
        "checkpoint_5",
    ]


def test_a_run_copied_to_a_bucket_goes_on_there(command, undisturbed, bucket):
    for name in files.listing(undisturbed):
        if not name.startswith("checkpoint_10"):
            files.upload(undisturbed / name, bucket / name)
    execute(command(bucket, keep_checkpoints=1))
    assert_same_run(bucket, undisturbed)
    kept = {"checkpoint_10", checkpoints.best(undisturbed).path.name}
    assert {path.name for path in bucket.glob("checkpoint_*")} == kept


def test_checkpoints_are_kept_by_count_and_by_period(command, tmp_path):
    execute(command(tmp_path, checkpoint_period=1, keep_checkpoints=2, keep_period=4))
    assert {path.name for path in tmp_path.glob("checkpoint_*")} == {f"checkpoint_{n}" for n in (4, 8, 9, 10)}


def test_the_best_checkpoint_outlives_later_ones_and_a_restart_and_is_exported(
    command, tmp_path, monkeypatch, caplog
):
    held_out = iter([(3, 1), (2, 1), (float("nan"), 1), (2.5, 1), (2.6, 1), (18, 2)])
    monkeypatch.setattr(trainer._Loop, "_evaluate", lambda *_: {"loss": Total(*next(held_out))})
    told_to_stop, write = [], logs.RunLog.write
    monkeypatch.setattr(
        logs.RunLog, "write", lambda log, step, x: told_to_stop.append(step) or write(log, step, x)
    )
    monkeypatch.setattr(
        stopping, "on_sigterm", lambda: contextlib.nullcontext(lambda: told_to_stop[-1:] == [7])
    )
    model_dir = tmp_path / "model"
    flags = command(model_dir, eval_period=2, keep_checkpoints=1)
    with pytest.raises(exits.PreemptedTogether):
        execute(flags)
    told_to_stop.clear()
    with caplog.at_level(logging.INFO, "audiolm_jax"):
        execute(flags)
    assert "2.00 nats" in caplog.text
    assert "at step 4: it was worse by step 10" in caplog.text
    assert {path.name for path in model_dir.glob("checkpoint_*")} == {"checkpoint_4", "checkpoint_10"}
    execute(["export", str(model_dir), f"--out={tmp_path / 'bundle'}"])
    assert json.loads((tmp_path / "bundle/bundle.json").read_text())["stages"]["coarse"]["step"] == 4

    execute(command(model_dir, 12, eval_period=2, keep_checkpoints=1))  # scored on other tokens
    assert [path.name for path in model_dir.glob("checkpoint_*")] == ["checkpoint_12"]
    assert "Expect noise" in caplog.text


def test_export_and_warm_start_only_read(command, undisturbed, tmp_path):
    model_dir = shutil.copytree(undisturbed, tmp_path / "model")
    (model_dir / "checkpoint_15.orbax-checkpoint-tmp").mkdir()  # a running job's
    before = {path: path.stat().st_mtime_ns for path in model_dir.rglob("*")}
    execute(["export", str(model_dir), "--step=5", f"--out={tmp_path / 'bundle'}"])
    execute([*command(tmp_path / "next"), f"--gin.INITIAL_CHECKPOINT_PATH={model_dir}"])
    assert {path: path.stat().st_mtime_ns for path in model_dir.rglob("*")} == before
    assert json.loads((tmp_path / "bundle/bundle.json").read_text())["stages"]["coarse"]["step"] == 5


def poison(monkeypatch, bad_steps):
    """Empties those steps' batches, and makes the gradient of an empty batch NaN."""
    loss, on_devices, steps = Stage.loss, trainer._Loop._on_devices, []

    def poisoned_loss(stage, batch, keys):
        objective, metrics = loss(stage, batch, keys)
        return objective + stage.head_bias[...].sum() * 0 / batch["targets"][0, 0], metrics

    def marked(loop, rows):
        steps.append(0)
        return on_devices(loop, rows | {"targets": rows["targets"] * (len(steps) not in bad_steps)})

    monkeypatch.setattr(Stage, "loss", poisoned_loss)
    monkeypatch.setattr(trainer._Loop, "_on_devices", marked)


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(command, tmp_path, monkeypatch):
    poison(monkeypatch, bad_steps={3, 4, 6})
    execute(command(tmp_path, 6, eval_period=100, checkpoint_period=1, keep_checkpoints=9))
    rows = logs.read_metrics(tmp_path)
    assert [(row["skipped_steps"], row["loss"] is None) for row in rows] == [
        (0, False),
        (0, False),
        (1, True),
        (2, True),
        (2, False),
        (3, True),
    ]
    assert {path.name[-1] for path in tmp_path.glob("checkpoint_*")} == set("1256")
    before, after = (checkpoints.find(tmp_path, step) for step in (5, 6))
    np.testing.assert_equal(after.read("weights"), before.read("weights"))
    changed = {
        name for name, x in after.read("optimizer").items() if (x != before.read("optimizer")[name]).any()
    }
    assert changed == {"skipped/in_all", "skipped/in_a_row"}


def test_many_such_steps_in_a_row_stop_the_run(command, tmp_path, monkeypatch):
    poison(monkeypatch, bad_steps=range(7, 100))
    with pytest.raises(UserError, match="not finite in 4 steps in a row, up to step 10"):
        execute(command(tmp_path, 20, eval_period=100, log_period=50, max_skipped_steps=4))
    assert checkpoints.latest(tmp_path).step == 5


def test_the_watchdog_turns_a_hang_into_stacks_and_an_exit(command, tmp_path):
    hung = in_new_process(
        *command(tmp_path, watchdog_seconds=3), "--import_module=faults", env=with_faults(HANG=1)
    )
    assert hung.returncode == exits.CRASHED
    assert "No progress for 3 s" in hung.stderr
    assert "trainer.py" in hung.stderr


def test_a_live_job_keeps_a_second_out(command, anywhere):
    with lease.held(anywhere, term=1), pytest.raises(UserError, match=f"in use by process {os.getpid()}"):
        execute(command(anywhere))
    assert not list(anywhere.glob("*"))


def test_of_several_that_wait_out_a_dead_job_s_lease_one_gets_it(anywhere):
    atomic.write_text(anywhere / ".lease-7", "process 1 on elsewhere\ntoken\n1\n0")
    outcomes, refusals, started = [], threading.Semaphore(0), time.monotonic()

    def contend():
        try:
            with lease.held(anywhere, term=1):
                outcomes.append(time.monotonic() - started)
                for _ in range(3):
                    refusals.acquire(timeout=10)
        except UserError:
            refusals.release()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    (waited,) = outcomes
    assert waited >= 1


def test_a_job_that_has_lost_its_lease_stops(tmp_path, monkeypatch):
    statuses, stopped = [], threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: (statuses.append(status), stopped.set()))
    with lease.held(tmp_path, term=1):
        atomic.write_text(tmp_path / ".lease-2", "process 1 on elsewhere\ntoken\n1\n1")
        assert stopped.wait(30)
    assert statuses[0] == exits.REFUSED
