"""t5x's gin flags."""

import argparse
import importlib
import re
from collections.abc import Sequence

from audiolm_jax.errors import UserError
from audiolm_jax.paths import location

_GIN_SYNTAX = re.compile(
    r"""["'\[({@%].*|True|False|None|-?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?""", re.DOTALL
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "gin", "--gin.NAME=VALUE sets one name. A bare word or path is a string."
    )
    group.add_argument("--gin_file", action="append", default=[], metavar="FILE", help="later ones win")
    group.add_argument(
        "--gin_bindings", action="append", default=[], metavar="'NAME = VALUE'", help="win over files"
    )
    group.add_argument(
        "--gin_search_paths",
        action="extend",
        default=[],
        type=lambda text: map(location, text.split(",")),
        metavar="DIR,...",
        help="where files are looked for, after the working directory and before the shipped ones",
    )


def as_bindings(arguments: Sequence[str]) -> list[str]:
    """Rewrites each --gin.NAME=VALUE as --gin_bindings."""

    def rewritten(argument: str) -> str:
        if not argument.startswith("--gin."):
            return argument
        name, equals, value = argument.removeprefix("--gin.").partition("=")
        if not equals:
            raise UserError(f"{argument} has no value. Write {argument}=VALUE.")
        return f"--gin_bindings={name} = {value if _GIN_SYNTAX.fullmatch(value) else repr(value)}"

    return list(map(rewritten, arguments))


def import_module(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name}: {error}. Give a module's name, without .py.") from error
