"""Train one stage or tokenizer, or go on from its latest checkpoint."""

import argparse
from collections.abc import Mapping
from typing import Any

from audiolm_jax.cli import gin_flags
from audiolm_jax.errors import UserError

EXAMPLE = (
    "train --gin_file=models/coarse.gin --gin_file=sizes/tiny.gin --gin_file=runs/pretrain.gin "
    "--gin.RECORDS_DIR=records --gin.MODEL_DIR=models/coarse --gin.TRAIN_STEPS=1000"
)

add_flags = gin_flags.add_flags


def read_job(flags: argparse.Namespace, defaults: Mapping[str, Any]) -> tuple[Any, str]:
    """A `TrainJob` or a `TokenizerJob`, and its config's text. `defaults` are for unset macros."""
    from audiolm_jax.cli.gin_build import Needs, require_effect
    from audiolm_jax.cli.gin_statements import Binding, Reader

    reader = Reader(flags)
    bindings = reader.given()
    defaults = {"RECORDS_DIR": None, **defaults}  # a plan or a seqio task may do without
    root = "TokenizerJob" if any(b.name == "TokenizerJob.model" for b in bindings) else "TrainJob"
    needs = Needs.of(root, [Binding("", name, "", x, "") for name, x in defaults.items()] + bindings)
    if not needs.bindings or "MODEL" in needs.unset_macros:
        raise UserError(
            "Training takes a recipe, or a model, a size and a run, such as "
            "--gin_file=models/coarse.gin --gin_file=sizes/tiny.gin --gin_file=runs/pretrain.gin."
        )
    require_effect(bindings, [needs])
    return needs.build(reader.imports)


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.pipeline.pretrain import TokenizerJob, pretrain
    from audiolm_jax.pipeline.train import train

    job, config_text = read_job(flags, {})
    if isinstance(job, TokenizerJob):
        pretrain(job, config_text)
    else:
        train(job, config_text)
