"""Turn a folder of audio into records. A rerun makes only what is missing."""

import argparse

from audiolm_jax.paths import local_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--audio", type=local_path, required=True, metavar="DIR")
    parser.add_argument("--semantic", type=local_path, required=True, help="what fit-semantic wrote")
    parser.add_argument("--codec", help="a hub name or a folder; default: kyutai/mimi")
    parser.add_argument("--levels", type=int, help="of the codec; default: 12")
    parser.add_argument("--out", type=local_path, required=True, metavar="RECORDS")


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.data.corpus import scan
    from audiolm_jax.pipeline.tokenize import tokenize
    from audiolm_jax.tokenizers.registry import DEFAULT_CODEC, DEFAULT_LEVELS, load_codec
    from audiolm_jax.tokenizers.semantic import load_semantic

    corpus, levels = scan(flags.audio), DEFAULT_LEVELS if flags.levels is None else flags.levels
    tokenize(
        corpus, flags.out, load_semantic(flags.semantic), load_codec(flags.codec or DEFAULT_CODEC), levels
    )
