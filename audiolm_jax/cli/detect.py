"""Score files with a bundle's detector, from 0 for real speech to 1 for the bundle's own."""

import argparse
import dataclasses
import json

from audiolm_jax.errors import UserError
from audiolm_jax.paths import location

EXAMPLE = "detect bundle a.wav b.mp3"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=location, metavar="BUNDLE")
    parser.add_argument("files", type=location, nargs="+", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax import audio, runtime
    from audiolm_jax.evaluation import detector
    from audiolm_jax.evaluation.table_text import printable

    runtime.enable_compilation_cache()
    loaded, scores, unscored = detector.load(flags.bundle), {}, {}
    for path in flags.files:
        try:
            scores[str(path)] = loaded.score(path)
        except audio.UnreadableAudio as error:
            unscored[str(path)] = error.reason
    accuracy, data = loaded.stored.accuracy, loaded.stored.data
    if flags.json:
        about = {"data": data, "held_out_accuracy": dataclasses.asdict(accuracy)}
        print(json.dumps({"scores": scores, "unscored": unscored, "detector": about}))
    elif scores:
        for name, score in scores.items():
            print(f"{score:.3f}  {detector.GENERATED if score > 0.5 else detector.REAL:9}  {printable(name)}")
        print(
            printable(f"It knows only this bundle's speech, and was right on {accuracy.value:.0f}% ({data}).")
        )
    if unscored:
        raise UserError(
            printable("Not scored: " + "; ".join(f"{x} ({y})" for x, y in unscored.items()) + ".")
        )
