"""Join trained stages and their tokenizers into a bundle, or export a trained tokenizer."""

import argparse

from audiolm_jax.paths import location

EXAMPLE = "export models/semantic models/coarse models/fine --out bundle"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_dirs", type=location, nargs="+", metavar="MODEL_DIR", help="or a checkpoint in one"
    )
    parser.add_argument("--out", type=location, required=True, metavar="BUNDLE")
    parser.add_argument(
        "--step", type=int, help="of every MODEL_DIR; default: that with the lowest held-out loss"
    )
    parser.add_argument("--semantic", type=location, help="the semantic tokenizer, if it has moved")
    parser.add_argument("--codec", help="the codec, if it has moved")


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.pipeline.export import export

    export(flags.model_dirs, flags.out, flags.semantic, flags.codec, step=flags.step)
