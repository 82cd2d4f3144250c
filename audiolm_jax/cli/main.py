"""The `audiolm` command. Its modules import their work only once the flags are read, so help is instant."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from audiolm_jax import allocator
from audiolm_jax.cli import export, fit_semantic, generate, gin_flags, run, tokenize, train
from audiolm_jax.errors import UserError

_COMMANDS = {
    "run": run,
    "fit-semantic": fit_semantic,
    "tokenize": tokenize,
    "train": train,
    "export": export,
    "generate": generate,
}


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="audiolm", description="Train and sample AudioLM.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_flags(command)
        command.add_argument(
            "--import_module",
            action="append",
            default=[],
            metavar="NAME",
            help="a module to import first, such as one that registers a codec",
        )
        command.set_defaults(execute=module.execute)
    return parser


def execute(arguments: Sequence[str]) -> None:
    """Runs a command in this process."""
    flags = _parser().parse_args(gin_flags.as_bindings(arguments))
    if flags.import_module:
        sys.path.append(str(Path.cwd()))  # as `python -m` would have it
    for name in flags.import_module:
        gin_flags.import_module(name)
    flags.execute(flags)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log = logging.getLogger("audiolm_jax")
    log.setLevel(logging.INFO)
    log.addHandler(_AboveProgressBars())
    log.propagate = False
    allocator.reuse_freed_memory()
    try:
        execute(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"audiolm: {error}")
    except KeyboardInterrupt:
        print("audiolm: Interrupted.", file=sys.stderr)
        sys.exit(130)
