"""Whether to start a command again, and what all launchers' flags share."""

import argparse
import sys
from collections.abc import Collection, Sequence

from audiolm_jax import exits


def say(text: str) -> None:
    print(f"launch: {text}", file=sys.stderr, flush=True)


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """Adds the common flags. What follows `--` is an `audiolm` command, with or without that word."""
    parser.add_argument("--max-crashes", type=int, default=10, help="to restart after; default: 10")
    parser.usage = "%(prog)s [flags] -- COMMAND [its flags]"
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags, command = parser.parse_args(arguments[:split]), list(arguments[split + 1 :])
    flags.command = command[1:] if command[:1] == ["audiolm"] else command
    if not flags.command:
        parser.error("give an audiolm command after --")
    return flags


class Restarts:
    """Preemption is free. Crashes are counted, since they may come again at once."""

    def __init__(self, most_crashes: int) -> None:
        self._crashes_left = most_crashes

    def final_status(self, statuses: Collection[int]) -> int | None:
        """From those of the hosts that ended by themselves. None means: start again."""
        if not any(statuses):
            return 0
        if exits.REFUSED in statuses:
            return exits.REFUSED
        if exits.RESTART in statuses:
            say("The command was told to stop. Starting it again.")
            return None
        self._crashes_left -= 1
        ending = "Giving up." if self._crashes_left < 0 else "Starting it again."
        say(f"The command failed with status {', '.join(map(str, sorted(set(statuses) - {0})))}. {ending}")
        return exits.CRASHED if self._crashes_left < 0 else None
