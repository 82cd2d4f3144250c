"""Fill one of the papers' tables for a bundle. A rerun goes on where it stopped."""

import argparse
import functools
import json

from audiolm_jax.cli import corpus_flags, sampling_flags
from audiolm_jax.cli.sampling_flags import list_of
from audiolm_jax.errors import validated
from audiolm_jax.evaluation import tables
from audiolm_jax.paths import location

EXAMPLE = "eval bundle --table asr --audio my_speech --held-out"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=location, metavar="BUNDLE")
    parser.add_argument("--table", required=True, help=", ".join(tables.NAMES))
    parser.add_argument("--out", type=location, metavar="DIR", help="default: BUNDLE-eval")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--seed", type=int, default=0, help="of the first sample; default: 0")
    sampling_flags.add_flags(parser)
    corpus_flags.add_flags(parser, default="a built-in set", subsets="the paper's")
    group = parser.add_argument_group("for some of the tables")
    add = functools.partial(group.add_argument, metavar="N")
    settings = [
        group.add_argument(
            "--held-out", action="store_const", const=True, help="only what tokenize holds out of --audio"
        ),
        add("--clips", type=int, help="score at most so many; default: all, or 12 of a built-in set"),
        add("--samples", type=int, help="generated for each clip; default: 3, or 1 in soundstorm"),
        add("--asr", metavar="MODEL", help="a CTC or Whisper model; default: facebook/wav2vec2-base-960h"),
        add("--min-seconds", type=float, help="asr; default: 4"),
        add("--max-seconds", type=float, help="asr; default: 10"),
        add("--min-files", type=int, help="of a speaker, for the classifier to learn them; default: 10"),
        add("--steps", type=int, help="to train a classifier; default: about one pass"),
        add("--items", type=location, metavar="FILE", help="tokens: an ABX .item file about --audio"),
        add("--decoder", type=location, metavar="DIR", help="tokens: an exported decoder of semantic tokens"),
        add("--layers", type=list_of(int), metavar="N[,N...]", help="tokens: encoder layers to sweep"),
        add("--clusters", type=list_of(int), metavar="N[,N...]", help="tokens: cluster counts to sweep"),
        add("--encoder", metavar="MODEL", help="tokens: the sweep's; default: the bundle's"),
        add(
            "--fit-audio",
            type=location,
            metavar="PATH",
            help="tokens: for the sweep's k-means; default: --audio",
        ),
    ]
    parser.set_defaults(settings=["audio", "subset", *(action.dest for action in settings)])


def execute(flags: argparse.Namespace) -> None:
    from pydantic import NonNegativeInt

    from audiolm_jax import hosts
    from audiolm_jax.evaluation import evaluate, table_text
    from audiolm_jax.evaluation.subject import Subject

    out, seed = (
        flags.out or evaluate.default_folder(flags.bundle),
        validated("seed", NonNegativeInt, flags.seed),
    )
    subject = Subject(flags.bundle, evaluate.work_in(out), seed, **sampling_flags.given(flags))
    given = {name: getattr(flags, name) for name in flags.settings if getattr(flags, name) not in (None, [])}
    result = evaluate.evaluate(subject, flags.table, given, out)
    if hosts.is_first():
        print(json.dumps(table_text.as_json(result)) if flags.json else table_text.beside_paper(result))
