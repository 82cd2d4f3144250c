"""Train one stage, or go on from its latest checkpoint."""

import argparse
from collections.abc import Mapping
from typing import Any

from audiolm_jax.cli import gin_flags
from audiolm_jax.errors import UserError

add_flags = gin_flags.add_flags


def read_job(flags: argparse.Namespace, defaults: Mapping[str, Any]) -> tuple[Any, str]:
    """A `TrainJob` and the text of its config. `defaults` are for macros that nothing else sets."""
    from audiolm_jax.cli.gin_build import Needs, require_effect
    from audiolm_jax.cli.gin_statements import Binding, Reader

    reader = Reader(flags)
    bindings = reader.given()
    defaults = {"RECORDS_DIR": None, **defaults}  # a plan or a seqio task may do without
    needs = Needs.of("TrainJob", [Binding("", name, "", x, "") for name, x in defaults.items()] + bindings)
    if not needs.bindings or "MODEL" in needs.unset_macros:
        raise UserError(
            "Training takes a recipe, or a model, a size and a run, such as "
            "--gin_file=models/coarse.gin --gin_file=sizes/tiny.gin --gin_file=runs/pretrain.gin."
        )
    require_effect(bindings, [needs])
    return needs.build(reader.imports)


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.pipeline.train import train

    train(*read_job(flags, {}))
