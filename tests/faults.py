"""For --import_module: makes a command go wrong, or note what it does, as the environment says."""

import json
import os
import signal
import time
from pathlib import Path

import jax

from audiolm_jax.data.loader import RecordsFeed
from audiolm_jax.data.tasks import Task
from audiolm_jax.training import trainer

HOST = os.environ.get("AUDIOLM_PROCESS_INDEX", "0")


def after(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments):
        result = original(*arguments)
        action(*arguments)
        return result

    setattr(owner, name, wrapped)


def note_draws(task, split, seed, indices):
    with Path(os.environ["NOTE_DRAWS"], HOST).open("a") as file:
        print(json.dumps(indices), file=file)


def signal_once(loop, outcome, step):
    host, at, name, marker = os.environ["SIGNAL_ONCE"].split(" ", 3)
    if (host, int(at)) == (HOST, step) and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), getattr(signal, name))


if "NOTE_DRAWS" in os.environ:
    after(Task, "draws", note_draws)
if "SIGNAL_ONCE" in os.environ:
    after(trainer._Loop, "_check", signal_once)
if "KILL_IN_SAVE" in os.environ:
    from orbax.checkpoint._src.path import atomicity

    for kind in (atomicity.AtomicRenameTemporaryPath, atomicity.CommitFileTemporaryPath):

        async def finalize(self, *arguments, original=kind.finalize, **options):
            if self.get_final().name == f"checkpoint_{os.environ['KILL_IN_SAVE']}":
                os.kill(os.getpid(), signal.SIGKILL)
            await original(self, *arguments, **options)

        kind.finalize = finalize
if "HANG" in os.environ:
    after(RecordsFeed, "batch", lambda *_: time.sleep(600))
if "KILL_AFTER_SHARDS" in os.environ:
    from audiolm_jax.pipeline.tokenize import ShardJob

    done = []
    after(ShardJob, "run", lambda *_: done.append(0))
    after(
        ShardJob,
        "run",
        lambda *_: len(done) == int(os.environ["KILL_AFTER_SHARDS"]) and os.kill(os.getpid(), signal.SIGKILL),
    )
if "NOTE_SHARDS" in os.environ:
    from audiolm_jax.pipeline.tokenize import ShardJob

    def note_shard(job, *_):
        Path(os.environ["NOTE_SHARDS"], job.shard.list_name).write_text(
            f"{HOST} {jax.numpy.zeros(1).device.id}"
        )

    after(ShardJob, "run", note_shard)
if "SHARD_BYTES" in os.environ:
    from audiolm_jax.data import shards

    shards._SHARD_BYTES = int(os.environ["SHARD_BYTES"])
if "OWN_FOLDER" in os.environ:
    Path(os.environ["OWN_FOLDER"], HOST).mkdir()
    os.chdir(Path(os.environ["OWN_FOLDER"], HOST))
