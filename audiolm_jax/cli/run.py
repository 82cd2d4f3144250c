"""Fit, tokenize, train the stages, export and write samples. A rerun goes on where it stopped."""

import argparse
from pathlib import Path

from audiolm_jax.cli import corpus_flags, gin_flags
from audiolm_jax.errors import UserError
from audiolm_jax.paths import local_path, shipped

EXAMPLE = "run --audio my_speech --out runs/mine"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=local_path, required=True, metavar="DIR")
    corpus_flags.add_flags(parser, default="the built-in corpus")
    parser.add_argument(
        "--recipe", metavar="NAME", help="a name or a gin file; default: tiny with --audio, else demo"
    )
    parser.add_argument("--evaluate", action="store_true", help="end with the papers' tables and a report")
    gin_flags.add_flags(parser)


def _recipe(name: str) -> str | Path:
    recipes = {
        path.stem: path
        for path in sorted((shipped("gin") / "recipes").glob("*.gin"))
        if not path.stem.startswith("paper_") and not path.stem.endswith(("_soundstream", "_w2v_bert"))
    }
    if name not in recipes and not name.endswith(".gin"):
        raise UserError(f"run has no recipe {name}. Choose one of {', '.join(recipes)}, or give a .gin file.")
    return recipes.get(name, name)


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.cli.run_jobs import read_jobs
    from audiolm_jax.data.corpus import scan
    from audiolm_jax.pipeline import run

    jobs = read_jobs(flags, _recipe(flags.recipe or ("tiny" if flags.audio else "demo")))
    given = scan(flags.audio, flags.subset, leave_out=flags.out) if flags.audio else None
    audio = {"audio": flags.audio, "subset": flags.subset} if flags.audio else {}
    run.run(flags.out, given, *jobs, audio if flags.evaluate else None)
