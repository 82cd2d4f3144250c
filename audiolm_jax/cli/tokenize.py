"""Turn a corpus into records. A rerun makes only what is missing."""

import argparse
import shlex
from pathlib import Path

from audiolm_jax import extras
from audiolm_jax.cli import corpus_flags
from audiolm_jax.errors import validated
from audiolm_jax.paths import location

EXAMPLE = "tokenize --audio my_speech --semantic semantic --out records"


def add_flags(parser: argparse.ArgumentParser) -> None:
    corpus_flags.add_flags(parser)
    parser.add_argument(
        "--semantic", type=location, help="what fit-semantic wrote; default: the codec's first level"
    )
    parser.add_argument("--codec", help="a hub name or a folder; default: kyutai/mimi")
    parser.add_argument("--levels", type=int, help="of the codec; default: 12")
    parser.add_argument(
        "--least-fidelity", type=float, help="of the codec's reconstruction, from 0 to 1; default: 0.5"
    )
    parser.add_argument("--out", type=location, required=True, metavar="RECORDS")
    parser.add_argument(
        "--beam",
        type=shlex.split,
        nargs="?",
        const=[],
        metavar="'OPTIONS'",
        help="run as an Apache Beam pipeline, as in --beam='--runner=DataflowRunner --project=...'",
    )


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.data import fidelity
    from audiolm_jax.data.corpus import scan
    from audiolm_jax.data.shards import Tokenizers
    from audiolm_jax.pipeline import tokenize

    given = {name: getattr(flags, name) for name in ("codec", "levels") if getattr(flags, name) is not None}
    tokenizers = Tokenizers(flags.semantic and str(flags.semantic), **given)
    runner: tokenize.Runner = tokenize.on_local_devices
    if flags.beam is not None:
        extras.require("beam", "--beam", "apache_beam")
        from audiolm_jax.pipeline.beam import BeamRunner

        folders = *filter(None, [flags.semantic]), *filter(Path.is_dir, [Path(tokenizers.codec)])
        places = [flags.audio, flags.out, *folders]
        runner = BeamRunner(flags.beam, flags.import_module, places)
    least = fidelity.LEAST if flags.least_fidelity is None else flags.least_fidelity
    least = validated("--least-fidelity", fidelity.Least, least)
    tokenize.tokenize(scan(flags.audio, flags.subset), flags.out, tokenizers, runner, least)
