"""Turns one recipe and the user's settings into a job for each model of a run."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from audiolm_jax.cli.gin_build import Needs, for_stage, require_effect
from audiolm_jax.cli.gin_statements import Binding, Reader
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import STAGES
from audiolm_jax.paths import shipped
from audiolm_jax.pipeline import run
from audiolm_jax.pipeline.run_config import TOKENIZERS, RunConfig
from audiolm_jax.pipeline.run_tokenizers import TokenizerJobs


def _places(values: Mapping[str, Any], chosen: Sequence[Binding]) -> list[Binding]:
    if taken := [b.name for b in chosen if b.selector in values or b.parameter.upper() in values]:
        raise UserError(f"run reads --audio and keeps everything under --out, so it takes no {taken[0]}.")
    return [Binding("", name, "", x, "run's flags") for name, x in values.items()]


def _in_use(every: Sequence[Binding], scopes: Sequence[str]) -> list[Binding]:
    """The shipped recipes have settings for every model, whichever of them run."""
    left_out = [b for b in every if b.scope in (*STAGES, *TOKENIZERS) and b.scope not in scopes]
    for b in left_out:
        if shipped("gin") not in Path(b.origin).parents:
            lack = f"stages has no {b.scope}" if b.scope in STAGES else f"{b.scope}_recipe is not"
            raise UserError(f"{b.name} is set, but RunConfig.{lack}.")
    return [b for b in every if b not in left_out]


def read_jobs(
    flags: argparse.Namespace, recipe: str | Path | None
) -> tuple[RunConfig, run.Jobs, TokenizerJobs]:
    reader, out = Reader(flags), flags.out.absolute()
    chosen = (reader.file(recipe) if recipe else []) + reader.given()
    every = reader.file(shipped("gin") / "runs/all.gin") + chosen
    own = Needs.of("RunConfig", every)
    config, _ = own.build(reader.imports)
    stages = tuple(stage for stage in STAGES if stage in config.stages)
    every = _in_use(every, [*stages, *config.recipes])

    def for_tokenizer(name: str) -> Needs:
        """It starts from its own recipe, since the run's unscoped settings are meant for the stages."""
        scoped = [b for b in every if b.scope == name]
        audio = {"AUDIO_DIR": str(flags.audio or out / run.SPOKEN), "SUBSETS": tuple(flags.subset)}
        places = _places(audio | {"MODEL_DIR": str(out / run.MODELS / name)}, scoped)
        needs = Needs.of("TokenizerJob", reader.file(config.recipes[name]) + for_stage(scoped, name) + places)
        if not needs.bindings:
            raise UserError(f"RunConfig.{name}_recipe, {config.recipes[name]}, trains no {name}.")
        require_effect(scoped, [needs], [name])
        return needs

    def for_a_stage(name: str) -> Needs:
        places = _places(
            {"RECORDS_DIR": str(out / run.RECORDS), "MODEL_DIR": str(out / run.MODELS / name)}, chosen
        )
        return Needs.of(
            "TrainJob", reader.file(shipped("gin") / f"models/{name}.gin") + for_stage(every, name) + places
        )

    needs = {name: for_a_stage(name) for name in stages}
    if any(b.name == "StageConfig.name" for b in chosen):
        raise UserError("run trains all its stages, so it takes no file of a single one. Use audiolm train.")
    require_effect([b for b in every if b.scope not in TOKENIZERS], [*needs.values(), own], stages)
    jobs = {name: need.build(reader.imports) for name, need in needs.items()}
    return config, jobs, {name: for_tokenizer(name).build(reader.imports) for name in config.recipes}
