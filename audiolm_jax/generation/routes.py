"""Which of a bundle's stages run for an output, and the checks that they belong together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import AUTOREGRESSIVE, StageName, TokenLayout

Acoustic = Literal["soundstorm", "autoregressive"]
Layouts = Mapping[StageName, TokenLayout]


def _faults(stages: Layouts) -> Iterator[str]:
    semantic, coarse = stages.get("semantic"), stages.get("coarse")
    for stream, what in (("semantic", "semantic tokenizers"), ("acoustic", "codecs")):
        users = {x.streams[stream].fingerprint: name for name, x in stages.items() if stream in x.streams}
        if len(users) > 1:
            yield f"The {' and '.join(users.values())} stages were trained on different {what}"
    for name, tokens in stages.items():
        if tokens.source is None:
            continue
        if tokens.semantic and semantic and not tokens.has_end and not semantic.has_durations:
            what = "SoundStorm" if name == "soundstorm" else "An aligned coarse stage"
            yield f"{what} needs durations, which a paper-layout semantic stage does not give"
        if not tokens.semantic and coarse:
            gives, takes = coarse.target.columns.stop, tokens.source.levels
            if gives < takes or (gives > takes and name == "fine"):
                yield f"The coarse stage gives {gives} levels; the {name} one takes {takes}"


def check_stages(stages: Layouts) -> None:
    """Any of them may be missing."""
    for fault in _faults(stages):
        raise UserError(f"{fault}. Use stages that belong together.")


def route(stages: Layouts, acoustic: Acoustic | None = None) -> tuple[StageName, ...]:
    """In the order in which they run. The default is SoundStorm, where there is one."""
    if acoustic is None and not {"soundstorm", "coarse"} & stages.keys():
        raise UserError(
            "The bundle has no coarse stage and no SoundStorm, so it makes no audio. Export it with one."
        )
    acoustic = acoustic or ("soundstorm" if "soundstorm" in stages else "autoregressive")
    needed: StageName = "soundstorm" if acoustic == "soundstorm" else "coarse"
    if needed not in stages:
        raise UserError(f"The bundle has no {needed} stage. Export it again with one, or change acoustic.")
    wanted: tuple[StageName, ...]
    if acoustic == "autoregressive":
        wanted = AUTOREGRESSIVE
    elif stages["soundstorm"].semantic:
        wanted = ("semantic", "soundstorm")
    else:  # it takes the fine stage's place
        wanted = ("semantic", "coarse", "soundstorm") if "coarse" in stages else ("soundstorm",)
    if "coarse" in wanted and not stages["coarse"].semantic:
        wanted = wanted[1:]
    return tuple(name for name in wanted if name in stages)


def cannot_continue(stages: Layouts, chosen: Sequence[StageName]) -> str | None:
    """Why that route cannot make new speech, if it cannot."""
    first = stages[chosen[0]]
    return f"The bundle has no {'semantic' if first.semantic else 'coarse'} stage" if first.source else None


def cannot_say_again(stages: Layouts, chosen: Sequence[StageName]) -> str | None:
    first = stages[chosen[0]]
    return None if first.semantic or first.source else "The bundle is acoustic-only"
