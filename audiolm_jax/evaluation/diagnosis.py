"""Why does it sound wrong? Each stage's loss on one clip, and the clip with more and more of it sampled."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.data import statistics
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation.table_text import Table, plain
from audiolm_jax.generation import routes
from audiolm_jax.generation.cascade import Request, for_decoding
from audiolm_jax.generation.engine import Engine, Settings
from audiolm_jax.models.layout import StageName
from audiolm_jax.storage.records import StreamName
from audiolm_jax.tokenizers.interfaces import Codes
from audiolm_jax.training import logs

Tokens = Mapping[StreamName, Codes]
_PROMPT_SHARE = 3  # a stage with no conditioning goes on from the clip's first third

_metrics = jax.jit(lambda model, batch: model.loss(batch, None)[1])


@dataclasses.dataclass(frozen=True)
class StageLoss:
    loss: float  # nats a token, given the true ones before it
    unigram_loss: float
    percent_saved: float
    tokens: int


class Rung(NamedTuple):
    name: str
    meaning: str
    clip: Clip


def stage_loss(engine: Engine, name: StageName, tokens: Tokens) -> StageLoss:
    model, layout = for_decoding(engine.parts.stage(name)), engine.layouts[name]
    frames = len(tokens[layout.target.stream])
    examples = [
        layout.example(tokens, at, min(frames, at + layout.frames)) for at in range(0, frames, layout.frames)
    ]
    total = logs.summed(_metrics(model, layout.batch([example], 1)) for example in examples)["loss"]
    unigram = statistics.unigram_losses(layout, np.asarray(model.unigram[...]), examples)["unigram_loss"]
    loss = float(total.sum / total.weight)
    return StageLoss(loss, unigram, 100 * (1 - loss / unigram), int(total.weight))


def weakest(losses: Mapping[StageName, StageLoss]) -> StageName:
    return min(losses, key=lambda name: np.nan_to_num(losses[name].percent_saved, nan=-np.inf))


def _routes(engine: Engine) -> list[tuple[StageName, ...]]:
    """For each stage, the stages from it to the end of its route. The shortest come first."""
    found: dict[StageName, tuple[StageName, ...]] = {}
    for acoustic in (None, "autoregressive"):
        try:
            stages = routes.route(engine.layouts, acoustic)
        except UserError:
            continue
        for first in range(len(stages)):
            found.setdefault(stages[first], stages[first:])
    if "fine" in engine.layouts:
        found.setdefault("fine", ("fine",))
    order: list[StageName] = ["fine", "soundstorm", "coarse", "semantic"]
    return [found[name] for name in order if name in found]


def ladder(engine: Engine, clip: Clip, tokens: Tokens, settings: Settings, seed: int) -> Iterator[Rung]:
    """Each rung samples one more stage's tokens. Where the sound first goes wrong, that part is at fault."""
    yield Rung("original", "the recording", clip)
    if "acoustic" not in tokens:
        return
    codec, true = engine.parts.codec, tokens["acoustic"]

    def heard(codes: Codes) -> Clip:
        return Clip(codec.decode(codes), codec.sample_rate, generated=True)

    yield Rung("codec", f"its true codes, at {true.shape[1]} levels", heard(true))
    for stages in _routes(engine):
        if engine.layouts[stages[0]].source:
            request = Request(engine.source(stages[0], tokens), true[:0], None, seed)
            given = f"the true input of the {stages[0]} stage"
        else:
            steps = max(1, timegrid.frames_within(clip.seconds / _PROMPT_SHARE, engine.grid_rate))
            start = Clip(clip.on_grid(steps, engine.grid_rate, codec.sample_rate), codec.sample_rate)
            prompt = {name: engine.tokens(name, [start])[0] for name in tokens}
            request = Request(engine.source(stages[0], prompt), prompt["acoustic"], len(true), seed)
            given = f"the first {float(start.seconds):g} s"
        ((_, codes),) = engine.run(stages, [request], settings)
        yield Rung(stages[0], f"{', '.join(stages)} sampled from {given}", heard(codes))


def as_text(losses: Mapping[StageName, StageLoss], files: Mapping[str, str]) -> str:
    """`files` holds what each rung's file means."""
    rows = [
        [name, f"{x.loss:.2f}", f"{x.unigram_loss:.2f}", f"{x.percent_saved:.1f}%", str(x.tokens)]
        for name, x in losses.items()
    ]
    name = weakest(losses)
    if losses[name].percent_saved > statistics.NEXT_TO_NOTHING:
        verdict = "It beats its unigram model, but by the least. That is usual for the last levels."
    else:
        verdict = "It hardly beats its unigram model: it is untrained or overfitted, or the clip is foreign."
    tables = [
        Table("Nats a token, given the true ones", [["Stage", "Loss", "Unigram", "Saved", "Tokens"], *rows]),
        Table(
            "Listen in this order, for where it first goes wrong",
            [["File", "Holds"], *map(list, files.items())],
        ),
    ]
    return "\n\n".join([*map(plain, tables), f"The weakest stage is {name}. {verdict}"])
