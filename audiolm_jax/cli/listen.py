"""Serve a blind listening test on 127.0.0.1: real or generated for one bundle, or A or B for two."""

import argparse
import logging
from typing import Annotated

from audiolm_jax import extras
from audiolm_jax.cli import corpus_flags, sampling_flags
from audiolm_jax.errors import validated
from audiolm_jax.paths import location

EXAMPLE = "listen bundle other_bundle"

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=location, metavar="BUNDLE")
    parser.add_argument("other", type=location, nargs="?", metavar="OTHER_BUNDLE")
    parser.add_argument("--out", type=location, metavar="DIR", help="default: BUNDLE-eval")
    corpus_flags.add_flags(parser, default="a built-in set", subsets="test-clean")
    parser.add_argument("--clips", type=int, help="the most trials; default: 100, or 15 for A or B")
    parser.add_argument("--seconds", type=float, help="with the prompt; default: 10, or 20 for A or B")
    parser.add_argument("--prompt-seconds", type=float, help="default: 3, or 4 for A or B")
    parser.add_argument("--port", type=int, default=0, help="default: any that is free")
    parser.add_argument("--result", action="store_true", help="print the result so far, and serve nothing")
    sampling_flags.add_flags(parser)


def execute(flags: argparse.Namespace) -> None:
    extras.require("eval", "listen", "flask", "pyloudnorm")
    from pydantic import Field

    from audiolm_jax.evaluation import evaluate, table_text
    from audiolm_jax.evaluation.listening import server, tally, trials
    from audiolm_jax.evaluation.subject import Subject
    from audiolm_jax.storage import lease

    port = validated("--port", Annotated[int, Field(ge=0, lt=2**16)], flags.port)
    out = flags.out or evaluate.default_folder(flags.bundle)
    bundles = list(filter(None, [flags.bundle, flags.other]))
    folder = out / trials.name_for(len(bundles))
    if not flags.result:
        subjects = [Subject(x, evaluate.work_in(out), **sampling_flags.given(flags)) for x in bundles]
        settings = validated("setting", trials.Settings, vars(flags))
        evaluate.require_own(out, folder.name)
        with lease.held_by_all(out):
            trials.prepare(subjects, settings, folder)
        with lease.held(folder, lease.SHORT_TERM):
            serving = server.server(folder, port)
            log.info("Open http://%s:%d/ to listen. Ctrl-C ends with the result.", server.HOST, serving.port)
            serving.serve_forever()
    print(table_text.beside_paper(tally.result(folder)))
