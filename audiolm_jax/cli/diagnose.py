"""Find which part of a bundle makes a clip sound wrong."""

import argparse
import dataclasses
import json

from audiolm_jax.cli import sampling_flags
from audiolm_jax.errors import UserError, validated
from audiolm_jax.paths import location, resolved

EXAMPLE = "diagnose bundle a.wav"

_LONGEST_SECONDS = 30


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=location, metavar="BUNDLE")
    parser.add_argument(
        "clip", type=location, metavar="FILE", help=f"its first {_LONGEST_SECONDS} s are used"
    )
    parser.add_argument("--out", type=location, metavar="DIR", help="default: BUNDLE-eval/diagnosis")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    sampling_flags.add_flags(parser, acoustic=False)


def execute(flags: argparse.Namespace) -> None:
    from pydantic import NonNegativeInt

    from audiolm_jax import audio, runtime
    from audiolm_jax.evaluation import diagnosis, evaluate
    from audiolm_jax.generation.engine import Engine
    from audiolm_jax.generation.parts import Parts

    runtime.enable_compilation_cache()
    seed, engine = validated("seed", NonNegativeInt, flags.seed), Engine(Parts(flags.bundle))
    settings = engine.settings(tuple(engine.layouts), **sampling_flags.given(flags))
    out = flags.out or evaluate.default_folder(flags.bundle) / evaluate.DIAGNOSIS
    if resolved(flags.clip).parent == resolved(out) and flags.clip.name.startswith("rung_"):
        raise UserError(f"The output would overwrite the input {flags.clip}. Choose another --out.")
    clip = audio.read_clip(flags.clip, seconds=_LONGEST_SECONDS)
    if clip.seconds < 1:
        raise UserError(f"{flags.clip} lasts {float(clip.seconds):g} s, and a diagnosis needs at least 1.")
    tokens = {name: engine.tokens(name, [clip])[0] for name in engine.streams}
    losses = {name: diagnosis.stage_loss(engine, name, tokens) for name in engine.layouts}
    files = {}
    for number, rung in enumerate(diagnosis.ladder(engine, clip, tokens, settings, seed)):
        rung.clip.save(path := out / f"rung_{number}_{rung.name}.wav")
        files[str(path)] = rung.meaning
    if flags.json:
        stages = {name: dataclasses.asdict(loss) for name, loss in losses.items()}
        print(json.dumps({"weakest": diagnosis.weakest(losses), "stages": stages, "rungs": files}))
    else:
        print(diagnosis.as_text(losses, files))
