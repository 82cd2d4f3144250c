"""Write one self-contained page with the tables, losses and audio of one run or several."""

import argparse

from audiolm_jax import extras
from audiolm_jax.paths import location

EXAMPLE = "report runs/mine runs/demo --out compare.html"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=location, nargs="+", metavar="DIR", help="of run, eval or train")
    parser.add_argument(
        "--out",
        type=location,
        metavar="PATH",
        help="an .html file, or a folder for report.html; default: the first DIR",
    )


def execute(flags: argparse.Namespace) -> None:
    extras.require("eval", "report", "matplotlib", "jinja2")
    from audiolm_jax.evaluation import report

    out = flags.out or flags.folders[0]
    report.write_report(flags.folders, out if out.suffix.lower() in (".html", ".htm") else out / report.PAGE)
