"""Generate audio: from nothing, from a prompt, or from another recording's semantic tokens."""

import argparse
import functools
import logging

from audiolm_jax.cli import sampling_flags
from audiolm_jax.errors import UserError
from audiolm_jax.paths import location, resolved

EXAMPLE = "generate bundle --prompt a.wav --prompt-seconds 3 --seconds 7 --out b.wav"

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_files = functools.partial(parser.add_argument, type=location, action="append", metavar="FILE")
    parser.add_argument("bundle", type=location, metavar="BUNDLE")
    parser.add_argument(
        "--out", type=location, required=True, metavar="FILE", help="a batch adds _0, _1, ..."
    )
    add_files("--prompt", help="audio to go on from; repeat it for a batch")
    parser.add_argument("--prompt-seconds", type=float, help="default: the whole prompt")
    add_files("--semantic-from", help="audio to say again; repeat it for a batch")
    parser.add_argument("--seconds", type=float, help="of new audio; default: 7, or all of --semantic-from")
    parser.add_argument("--seed", type=int, action="append", help="default: 0; repeat it for a batch")
    sampling_flags.add_flags(parser)


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax import audio
    from audiolm_jax.generation.audiolm import load

    audio.require_writable(flags.out)
    prompts, sources, seeds = flags.prompt or [], flags.semantic_from or [], flags.seed or [0]
    count = max(len(prompts), len(sources), len(seeds))
    outs = [flags.out] if count == 1 else [flags.out.with_stem(f"{flags.out.stem}_{n}") for n in range(count)]
    if overwritten := set(map(resolved, outs)) & set(map(resolved, prompts + sources)):
        raise UserError(f"The output would overwrite the input {min(overwritten)}. Choose another --out.")
    for out in outs:
        audio.require_replaceable(out)
    clips = load(flags.bundle).generate(
        flags.prompt,
        flags.seconds,
        seeds,
        prompt_seconds=flags.prompt_seconds,
        semantic_from=flags.semantic_from,
        **sampling_flags.given(flags),
    )
    for clip, out in zip(clips, outs, strict=True):
        clip.save(out)
        log.info("Wrote %s: %g s.", out, clip.seconds)
