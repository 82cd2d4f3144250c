"""Show what training would take on a slice of accelerators, with no hardware and no records."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from audiolm_jax import slices
from audiolm_jax.cli import gin_flags, train
from audiolm_jax.errors import UserError, validated

EXAMPLE = "plan --slice v4-32 --gin_file=recipes/paper_coarse.gin"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slice", required=True, help="such as v4-32, v5e-16, v5p-32, v6e-16 or h100-8")
    parser.add_argument("--mfu", type=float, default=0.35, help="the share of peak to assume; default: 0.35")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    gin_flags.add_flags(parser)


def _jobs(flags: argparse.Namespace) -> dict[str, tuple[Any, Any]]:
    """Each with its token rates, if known. Only a recipe of `run` has several, and names them."""
    from audiolm_jax.cli.gin_statements import Reader
    from audiolm_jax.models.layout import STAGES
    from audiolm_jax.pipeline.plan import default_streams

    if not any(b.scope in STAGES or b.name.startswith("RunConfig.") for b in Reader(flags).given()):
        places = {"MODEL_DIR": "unused", "AUDIO_DIR": "unused", "TRAIN_STEPS": 1_000_000}
        return {"": (train.read_job(flags, places)[0], None)}
    from audiolm_jax.cli.run_jobs import read_jobs

    run = argparse.Namespace(**vars(flags), out=Path("unused"), audio=None, subset=())
    config, jobs, _ = read_jobs(run, None)
    return {name: (job, default_streams(config)) for name, (job, _) in jobs.items()}


def execute(flags: argparse.Namespace) -> None:
    from pydantic import Field

    from audiolm_jax.pipeline.plan import plan

    target = slices.parse(flags.slice)
    mfu = validated("--mfu", Annotated[float, Field(gt=0, le=1)], flags.mfu)
    plans = {name: plan(job, target, mfu, streams) for name, (job, streams) in _jobs(flags).items()}
    fields = {name: dataclasses.asdict(found) | {"fits": found.fits} for name, found in plans.items()}
    tables = (f"{name}\n{found.table()}".lstrip("\n") for name, found in plans.items())
    print(json.dumps(fields.get("", fields)) if flags.json else "\n\n".join(tables))
    for found in plans.values():
        if not found.fits:
            raise UserError(
                f"The step needs {found.bytes_per_chip / slices.GIB:.1f} GiB a chip, and {target.name} has "
                f"{found.chip_bytes / slices.GIB:.0f}. Leave TrainerConfig.num_microbatches unset or raise "
                "it, raise fsdp_size, or use more chips."
            )
