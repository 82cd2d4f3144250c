"""Exit statuses, which tell a launcher whether starting the command again can help."""

REFUSED = 2  # bad input: it cannot. Not 1, with which libraries end a process for reasons of their own
CRASHED = 70  # a lost host, a hang or a bug: it may
RESTART = 75  # told to stop, and nothing is lost


class Preempted(BaseException):
    """Raised on SIGTERM."""


class PreemptedTogether(Preempted):
    """Raised on every host at the same step, once that step is saved."""
