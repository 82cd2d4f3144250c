"""How long two whole commands take. They have no peer, only a time to keep to."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import inputs, turns

_MOST_SECONDS = {"help": 0.3, "generate": 8.0}


def _audiolm(*arguments: object) -> None:
    command = [sys.executable, "-m", "audiolm_jax", *map(str, arguments)]
    done = subprocess.run(command, cwd=turns.ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def _like_the_demo(folder: Path) -> Path:
    """The demo's recipe on made-up inputs, for one step a stage."""
    settings = [f"{stage}/TRAIN_STEPS=1" for stage in ("semantic", "coarse", "fine")] + [
        f"RunConfig.codec={folder / inputs.CODEC}",
        f"SemanticConfig.encoder={folder / inputs.ENCODER}",
        "SemanticConfig.layer=1",
        "RunConfig.least_fidelity=0",
    ]
    flags = [f"--audio={inputs.corpus(folder, 60)}", *(f"--gin.{setting}" for setting in settings)]
    _audiolm("run", "--recipe=demo", f"--out={folder / 'demo'}", *flags)
    return folder / "demo/bundle"


def measured(folder: Path, bundle: Path | None) -> dict[str, Any]:
    """The best of three, after one that fills the caches."""
    bundle = bundle.resolve() if bundle else _like_the_demo(folder)
    commands = {
        "help": ["--help"],
        "generate": ["generate", str(bundle), "--seconds=1", f"--out={folder}/a.wav"],
    }
    times = {
        name: [turns.seconds(functools.partial(_audiolm, *x)) for _ in range(4)]
        for name, x in commands.items()
    }
    best = {name: min(each[1:]) for name, each in times.items()}
    return {f"{name}_seconds": seconds for name, seconds in best.items()} | {
        "compile_seconds": times["generate"][0] - best["generate"],
        "met": all(best[name] <= most for name, most in _MOST_SECONDS.items()),
    }
