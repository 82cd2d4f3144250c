"""The flags that change how a bundle samples."""

import argparse
from collections.abc import Callable
from typing import Any

_NAMES = ("acoustic", "passes", "temperature", "top_k", "top_p", "spread")


def list_of(kind: type) -> Callable[[str], list[float]]:
    def numbers(text: str) -> list[float]:
        return [kind(part) for part in text.split(",")]

    return numbers


def add_flags(parser: argparse.ArgumentParser, acoustic: bool = True) -> None:
    if acoustic:
        choices = ["soundstorm", "autoregressive"]
        parser.add_argument("--acoustic", choices=choices, help="default: soundstorm, if the bundle has one")
    parser.add_argument(
        "--passes",
        type=list_of(int),
        metavar="N[,N...]",
        help="SoundStorm's, for its first level or levels; the others get one each; default: the bundle's",
    )
    for flag, kind in (("--temperature", float), ("--top-k", int), ("--top-p", float)):
        parser.add_argument(
            flag,
            type=list_of(kind),
            metavar="X[,X...]",
            help="one value, or one for each stage that runs; default: the bundle's",
        )
    parser.add_argument(
        "--spread",
        type=float,
        help="from 0 for the codes nearest to the model's mean, to 1 for those drawn; default: the bundle's",
    )


def given(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if name in _NAMES}
