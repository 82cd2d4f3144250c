"""One module a table. Each has `Settings`, and `fill(subject, settings, out)`, which returns a `Sheet`."""

NAMES = ("tokens", "asr", "speaker", "zerospeech", "detector", "soundstorm")
TABLES = {name: f"{__name__}.{name}" for name in NAMES}  # the modules. Users may add their own
