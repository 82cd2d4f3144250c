"""Fit the semantic tokenizer: k-means over an encoder's features."""

import argparse

from audiolm_jax.cli import corpus_flags
from audiolm_jax.errors import validated
from audiolm_jax.paths import location

EXAMPLE = "fit-semantic --audio my_speech --out semantic"


def add_flags(parser: argparse.ArgumentParser) -> None:
    corpus_flags.add_flags(parser)
    parser.add_argument("--out", type=location, required=True, metavar="SEMANTIC")
    parser.add_argument("--encoder", help="a hub name or a folder; default: facebook/w2v-bert-2.0")
    parser.add_argument("--layer", type=int, help="default: 15")
    parser.add_argument(
        "--pool", type=int, help="encoder frames averaged into one token; default: as many as give 25 Hz"
    )
    parser.add_argument("--clusters", type=int, help="default: 1024")
    parser.add_argument("--max-frames", type=int, help="the most that are sampled; default: 100000")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: this machine's fastest")
    parser.add_argument("--seed", type=int, help="default: 0")


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.data.corpus import scan
    from audiolm_jax.pipeline.fit_semantic import SemanticConfig, fit_semantic

    given = {name: value for name, value in vars(flags).items() if value is not None}
    config = validated("setting", SemanticConfig, given)
    fit_semantic(scan(flags.audio, flags.subset), flags.out, config)
