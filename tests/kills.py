"""Kills commands at random moments, or fills the disk under them, and checks that reruns lose nothing.

    python tests/kills.py FOLDER [--kills 40] [--seed 0] [--full-disk] [COMMAND...]

Each try is a fork of one process that has imported everything, so it starts at once. --full-disk mounts a
small tmpfs, so run that under `unshare -rm`.
"""

import argparse
import contextlib
import hashlib
import importlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2", "NO_GCE_CHECK": "true"}

from builders import STORED, write_corpus

from audiolm_jax import exits, files
from audiolm_jax.cli import main as command_line
from audiolm_jax.data import shards
from audiolm_jax.models import classifier
from audiolm_jax.storage import checkpoints, lease, tensors

COMMANDS = ("download", "fit-semantic", "tokenize", "train", "export", "generate")
COMMANDS += ("diagnose", "eval", "report", "run")
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree"}
_SIZES = {"layers": 1, "width": 8, "heads": 1, "mlp_width": 8}
_PERIODS = {
    "checkpoint_period": 2,
    "eval_period": 3,
    "log_period": 1,
    "keep_checkpoints": 1,
    "lease_seconds": 1,
}
_SMALLEST = [
    *(f"--gin.TransformerConfig.{key}={x}" for key, x in _SIZES.items()),
    *(f"--gin.TrainerConfig.{key}={x}" for key, x in _PERIODS.items()),
    *(
        f"--gin.{x}"
        for x in ("BATCH_SIZE=2", "TRAIN_STEPS=6", "COARSE_LEVELS=2", "StageConfig.crop_seconds=0.4")
    ),
]


def arguments(name, audio, out):
    """On the stored tokenizers, records and bundle."""
    bundle = STORED / "bundle"
    codec, semantic = bundle / "codec", bundle / "semantic_tokenizer"
    fit = {"encoder": semantic / "encoder", "layer": 1, "clusters": 8, "dtype": "float32"}
    run = {"codec": codec, "levels": 3, "least_fidelity": 0, "sample_seconds": 1}
    run |= {"stages": ("semantic", "coarse")}
    gin_files = [f"--gin_file={x}.gin" for x in ("models/coarse", "sizes/tiny", "runs/pretrain")]
    both, to = [f"--semantic={semantic}", f"--codec={codec}"], f"--out={out}"
    flags = {
        "fit-semantic": [f"--audio={audio}", *(f"--{key}={x}" for key, x in fit.items()), to],
        "tokenize": [f"--audio={audio}", *both, "--levels=3", "--least-fidelity=0", to],
        "train": [*gin_files, *_SMALLEST, f"--gin.RECORDS_DIR={STORED}/records", f"--gin.MODEL_DIR={out}"],
        "export": [STORED / "model", *both, to],
        "generate": [bundle, "--seconds=1", "--seed=0", "--seed=1", f"--out={out}/a.wav"],
        "eval": [
            bundle,
            "--table=speaker",
            f"--audio={audio}",
            "--min-files=2",
            "--steps=3",
            "--samples=1",
            to,
        ],
        "run": [f"--audio={audio}", *_SMALLEST, to]
        + [f"--gin.SemanticConfig.{key}={x}" for key, x in fit.items()]
        + [f"--gin.RunConfig.{key}={x}" for key, x in run.items()],
    }
    flags |= {"diagnose": [bundle, audio / "ann/clip1.wav", to], "report": [STORED / "listening", to]}
    return [name, *map(str, flags[name])]


@contextlib.contextmanager
def download_of(audio, out):
    """From a server of its own."""
    archive = Path(shutil.make_archive(audio, "tar", audio.parent, audio.name))
    server = [sys.executable, "-um", "http.server", "--bind=127.0.0.1", f"--directory={archive.parent}", "0"]
    with subprocess.Popen(server, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        url = re.search(r"http://[\d.:]+/", process.stdout.readline())[0] + archive.name
        checksum = hashlib.md5(archive.read_bytes()).hexdigest()
        try:
            yield [
                "download",
                "libri-light/small",
                f"--url={url}",
                f"--checksum=md5:{checksum}",
                f"--out={out}",
            ]
        finally:
            process.terminate()


def forked(action, log):
    if pid := os.fork():
        return pid
    status = 0
    try:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os.dup2(1, 2)
        action()
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def attempt(line, out, log, change=None, seconds=0.0):
    """Dies `seconds` after its start or, with `change`, after it begins that many changes under `out`."""

    def action():
        changes = []
        killer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))

        def hook(event, details):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in _CHANGES) and str(details[0]).startswith(str(out.parent)):
                changes.append(event)
                if len(changes) == change:
                    killer.start() if seconds else os.kill(os.getpid(), signal.SIGKILL)

        if change is None and seconds:
            killer.start()
        sys.addaudithook(hook)
        sys.argv[1:] = line
        command_line.main()
        print(f"changes: {len(changes)}")

    return status_of(forked(action, log))


def contents(out):
    """A digest of all that a result consists of. Reading a checkpoint checks it."""
    found = {}
    for folder in out.rglob("checkpoint_*"):
        if folder.name.removeprefix("checkpoint_").isdigit() and "work" not in folder.parts:
            checkpoint = checkpoints.find(folder)
            items = [checkpoint.read(item) for item in ("weights", "optimizer")]
            found[str(folder.relative_to(out))] = tensors.fingerprint(items)
    for name in files.listing(out):
        if name.endswith("metrics.jsonl") and not name.startswith("work/"):
            rows = (out / name).read_text().splitlines(keepends=True)
            found[name] = [[x["step"], x["loss"]] for x in map(json.loads, filter(lambda x: "\n" in x, rows))]
        elif not any(word in name for word in ("checkpoint_", "tfevents", "work/")):
            found[name] = tensors.fingerprint((out / name).read_bytes().hex())
    return found


def read_contents(out, log):
    """In a fork, since JAX must not start in the process that forks."""
    reply = log.with_suffix(".json")
    assert not status_of(forked(lambda: reply.write_text(json.dumps(contents(out))), log)), log.read_text()
    return json.loads(reply.read_text())


def require_nothing_wrong(found, expected):
    """What is there already is final, but for the logs, and the checkpoints that later ones replace."""
    for name, digest in found.items():
        if name.endswith("metrics.jsonl"):
            assert digest == expected[name][: len(digest)], name
        elif name in expected and not name.endswith(("dataset_info.json", "features.json", "metadata.json")):
            assert digest == expected[name], name


@contextlib.contextmanager
def small_disk(folder, size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)
    try:
        yield lambda: subprocess.run(["mount", "-o", "remount,size=1g", folder], check=True)
    finally:
        subprocess.run(["umount", folder], check=True)


def trial(line, out, log, kills, rng, full_disk):
    for _ in range(2 if kills > 5 else 1):  # the second finds its programs compiled, as the others will
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        started = time.monotonic()
        assert not attempt(line, out, log), log.read_text()
    seconds, changes = time.monotonic() - started, int(re.search(r"changes: (\d+)", log.read_text())[1])
    expected, done = read_contents(out, log), 0
    size = sum(-(-x // 4096) * 4096 for x in files.listing(out).values())

    def finish():
        if attempt(line, out, log):  # a command that makes a new folder says so if it was done already
            assert "already exists" in log.read_text(), log.read_text()
        # A kill just after the last save leaves an older checkpoint too.
        found = {x: y for x, y in read_contents(out, log).items() if x in expected or "checkpoint_" not in x}
        assert found == expected, [x for x in found | expected if found.get(x) != expected.get(x)]

    while done < kills:
        shutil.rmtree(out.parent)
        out.parent.mkdir()
        if full_disk:
            with small_disk(out.parent, rng.randrange(4096, size, 4096)) as make_room:
                status, text = attempt(line, out, log), log.read_text()
                assert status, "it fitted"
                assert "Make room" in text and "Traceback" not in text, text
                require_nothing_wrong(read_contents(out, log), expected)
                make_room()
                finish()
            done += 1
            continue
        for count in range(1, min(4, kills - done) + 1):  # reruns are killed too
            at_a_change = rng.randint(1, max(1, changes // count)), rng.choice([0, rng.uniform(0, 0.02)])
            when = at_a_change if rng.random() < 0.7 else (None, rng.uniform(0, seconds / count))
            if (status := attempt(line, out, log, *when)) in (0, exits.REFUSED):
                break
            assert status == -signal.SIGKILL, log.read_text()
            done += 1
            require_nothing_wrong(read_contents(out, log), expected)
        finish()
    print(f"{line[0]}: {done} {'full disks' if full_disk else 'kills'}, and nothing lost", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commands", nargs="*", default=COMMANDS)
    parser.add_argument("--kills", type=int, default=40, help="of each command")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-disk", action="store_true")
    flags = parser.parse_args()
    for module in ("pipeline.run", "cli.run_jobs", "evaluation.tables.speaker"):
        importlib.import_module(f"audiolm_jax.{module}")
    sys.modules["torch"] = None  # tensorboardX would import it
    shards._SHARD_BYTES, lease.SHORT_TERM, lease.LONGEST_TERM, classifier.WIDTHS = 1, 1, 1, (4, 8)
    folder = flags.folder.resolve()
    for speaker, seconds in (("ann", [3.2, 1.4]), ("bob", [3.3, 1.5])):
        write_corpus(folder / "audio" / speaker, seconds)
    for name in flags.commands:
        places = folder / "audio", (out := folder / "disk/out")
        with (
            download_of(*places)
            if name == "download"
            else contextlib.nullcontext(arguments(name, *places)) as line
        ):
            trial(
                line, out, folder / "log", flags.kills, random.Random(f"{flags.seed} {name}"), flags.full_disk
            )


if __name__ == "__main__":
    main()
