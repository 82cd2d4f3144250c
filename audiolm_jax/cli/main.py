"""The `audiolm` command. Its modules import their work only once the flags are read, so help is instant."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from audiolm_jax import exits
from audiolm_jax.cli import (
    check,
    detect,
    diagnose,
    download,
    eval,
    export,
    fit_semantic,
    generate,
    gin_flags,
    listen,
    plan,
    report,
    run,
    tokenize,
    train,
)
from audiolm_jax.errors import UserError, suggestion

_COMMANDS = {
    "run": run,
    "download": download,
    "fit-semantic": fit_semantic,
    "tokenize": tokenize,
    "plan": plan,
    "check": check,
    "train": train,
    "export": export,
    "generate": generate,
    "diagnose": diagnose,
    "eval": eval,
    "detect": detect,
    "listen": listen,
    "report": report,
}
_ON_EVERY_HOST = (check.execute, tokenize.execute, train.execute, eval.execute)

log = logging.getLogger("audiolm_jax")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


class _Parser(argparse.ArgumentParser):
    def __init__(self, example: str, **options: Any) -> None:
        super().__init__(
            epilog=f"example:\n  audiolm {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            suggest_on_error=True,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        cause = sys.exception()  # argparse hides what a flag's type has to say
        if isinstance(cause, argparse.ArgumentError) and isinstance(cause.__context__, UserError):
            raise UserError(f"{cause.argument_name}: {cause.__context__}")
        raise UserError(f"{message[0].upper()}{message[1:].rstrip('.')}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A misspelt flag is the likelier cause of a missing one, so it is named first."""
        known = self._option_string_actions
        for typed in (x.partition("=")[0] for x in args or () if x.startswith("--") and not self._subparsers):
            if typed not in known and typed != "--":
                raise UserError(
                    f"{self.prog} has no flag {typed}.{suggestion(typed, known) or ' See its --help.'}"
                )
        return super().parse_known_args(args, namespace)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("run --out runs/demo", prog="audiolm", description="Train and sample AudioLM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, example=module.EXAMPLE
        )
        module.add_flags(command)
        command.add_argument(
            "--import_module",
            action="append",
            default=[],
            metavar="NAME",
            help="a module to import first, such as one that registers a codec or a seqio task",
        )
        command.set_defaults(execute=module.execute)
    return parser.parse_args(gin_flags.as_bindings(arguments))


def _several_hosts() -> bool:
    return os.environ.get("AUDIOLM_MULTIHOST") == "1"


def _import_and_execute(flags: argparse.Namespace) -> None:
    if flags.import_module:
        sys.path.append(str(Path.cwd()))  # as `python -m` would have it
    for name in flags.import_module:
        gin_flags.import_module(name)
    flags.execute(flags)


def execute(arguments: Sequence[str]) -> None:
    """Runs a command in this process. Under a launcher, most commands work on the first host alone."""
    flags = parse(arguments)
    if not _several_hosts() or flags.execute is plan.execute:
        _import_and_execute(flags)
        return
    if flags.execute is run.execute:
        raise UserError("run works in one process. Under a launcher, give its steps one by one.")
    if flags.execute is listen.execute:
        raise UserError("listen works in one process. Start it without a launcher.")
    from audiolm_jax import hosts

    hosts.join()
    if not hosts.is_first():
        log.setLevel(logging.WARNING)
    if hosts.is_first() or flags.execute in _ON_EVERY_HOST:
        _import_and_execute(flags)
    hosts.wait_for_all()


def _on_sigterm(*_: object) -> NoReturn:
    raise exits.Preempted("Stopped on SIGTERM.")


def _on_unraisable(event: Any) -> None:
    """When one of Orbax's reads fails, the others finish into an event loop that has closed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _exit(status: int, message: object, together: bool = False) -> NoReturn:
    print(f"audiolm: {message}", file=sys.stderr, flush=True)
    if _several_hosts() and not together:
        os._exit(status)  # JAX's own exit would wait minutes for hosts that are waiting for this one
    sys.exit(status)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log.setLevel(logging.INFO)
    log.addHandler(_AboveProgressBars())
    log.propagate = False
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)  # Orbax raises those too
    signal.signal(signal.SIGTERM, _on_sigterm)
    sys.unraisablehook = _on_unraisable
    try:
        execute(sys.argv[1:])
    except UserError as error:
        _exit(exits.REFUSED, error)
    except exits.Preempted as error:
        _exit(
            exits.RESTART,
            f"{error} The same command goes on from there.",
            isinstance(error, exits.PreemptedTogether),
        )
    except KeyboardInterrupt:
        _exit(130, "Interrupted.")
    except Exception as error:
        from audiolm_jax.cli import failures

        _exit(*failures.explained(error))
