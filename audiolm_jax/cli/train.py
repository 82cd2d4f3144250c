"""Train one stage, or go on from its latest checkpoint."""

import argparse

from audiolm_jax.cli import gin_flags
from audiolm_jax.errors import UserError

add_flags = gin_flags.add_flags


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.cli.gin_build import Needs, require_effect
    from audiolm_jax.cli.gin_statements import Reader
    from audiolm_jax.pipeline.train import train

    reader = Reader(flags)
    bindings = reader.given()
    needs = Needs.of("TrainJob", bindings)
    if not needs.bindings or "MODEL" in needs.unset_macros:
        raise UserError(
            "Training takes a model, a size and a run, such as "
            "--gin_file=models/coarse.gin --gin_file=sizes/tiny.gin --gin_file=runs/pretrain.gin."
        )
    require_effect(bindings, [needs])
    train(*needs.build(reader.imports))
