"""AudioLM and SoundStorm in JAX. The names below load on first use, so that importing it is instant."""

import importlib
from typing import Any

_HOMES = {
    "Clip": "audio",
    "UserError": "errors",
    "load": "generation.audiolm",
    "load_codec": "tokenizers.registry",
    "load_encoder": "tokenizers.registry",
    "read_audio": "audio",
    "write_audio": "audio",
}
__all__ = [*_HOMES, "soundstorm"]


def __getattr__(name: str) -> Any:
    if name == "soundstorm":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
