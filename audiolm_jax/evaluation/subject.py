"""The bundle under test, and the audio that it makes of utterances. Tables share all of it through `Work`."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from audiolm_jax import audio, hosts, runtime, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import Unsupported, UserError
from audiolm_jax.evaluation.utterances import Utterance, by_key
from audiolm_jax.evaluation.work import Work
from audiolm_jax.generation import routes
from audiolm_jax.generation.cascade import Request
from audiolm_jax.generation.engine import Engine
from audiolm_jax.generation.parts import Parts
from audiolm_jax.models.layout import StageName
from audiolm_jax.paths import Location
from audiolm_jax.storage import tensors
from audiolm_jax.storage.records import StreamName
from audiolm_jax.tokenizers.interfaces import Codec, Codes

PROMPT_SECONDS, NEW_SECONDS = 3, 7
Stages = tuple[StageName, ...]
Tokens = Callable[[Utterance], Codes]


@dataclasses.dataclass(frozen=True)
class _Job:
    utterance: Utterance
    seed: int
    key: str


class Subject:
    def __init__(self, bundle: Location, work: Work, seed: int = 0, **sampling: Any) -> None:
        """`sampling` is what `generate` takes: acoustic, passes, temperature, top_k, top_p and spread."""
        runtime.enable_compilation_cache()
        self.bundle, self.work, self._seed = bundle, work, seed
        self.engine, self._acoustic = Engine(Parts(bundle)), sampling.pop("acoustic", None)
        self.settings = self.engine.settings(tuple(self.engine.layouts))
        if self._acoustic or any(value is not None for value in sampling.values()):
            self.settings |= self.engine.settings(self.route(), **sampling)

    def route(self, acoustic: routes.Acoustic | None = None) -> Stages:
        try:
            return routes.route(self.engine.layouts, acoustic or self._acoustic)
        except UserError as error:
            raise Unsupported(str(error).split(". ")[0]) from error

    def recipe(self, stages: Stages) -> Any:
        """All that decides what those stages generate."""
        stored = self.engine.parts.manifest.stages
        return [(stored[name].fingerprint, stored[name].model, self.settings[name]) for name in stages]

    @property
    def fingerprint(self) -> str:
        return tensors.fingerprint(self.recipe(self.route()))

    def tokens(
        self, stream: StreamName, utterances: Iterable[Utterance], grid: Fraction | None = None
    ) -> Tokens:
        def compute(batch: Sequence[Utterance]) -> Iterable[Any]:
            return (x.tolist() for x in self.engine.tokens(stream, [each.read() for each in batch], grid))

        levels = stream == "acoustic" and self.engine.most_levels
        recipe = self.engine.streams[stream].fingerprint, levels, str(grid or self.engine.grid_rate)
        done = self.work.each(f"{stream} tokens", recipe, by_key(utterances), compute)
        return lambda utterance: np.array(done[utterance.key], np.int32)

    def _rendered(
        self,
        name: str,
        recipe: Any,
        utterances: Sequence[Utterance],
        samples: int,
        codes: Callable[[Sequence[_Job]], Iterable[Codes]],
        decoder: Codec | None = None,
    ) -> list[Utterance]:
        recipe = recipe, (decoder or self.engine.streams["acoustic"]).fingerprint
        folder, seeds = self.work.folder(name, recipe), range(self._seed, self._seed + samples)
        jobs = [_Job(x, n, tensors.fingerprint(folder.name, x.key, n)) for x in utterances for n in seeds]

        def compute(batch: Sequence[_Job]) -> Iterable[float]:
            codec = decoder or self.engine.parts.codec
            for job, made in zip(batch, codes(batch), strict=True):
                clip = Clip(codec.decode(made), codec.sample_rate, generated=True)
                clip.save(folder / f"{job.key}.flac")
                yield float(clip.seconds)

        seconds = self.work.each(name, recipe, {job.key: job for job in jobs}, compute)
        return [
            dataclasses.replace(
                job.utterance,
                seconds=seconds[job.key],
                key=job.key,
                read=functools.partial(audio.read_clip, folder / f"{job.key}.flac"),
            )
            for job in jobs
        ]

    def through_codec(self, utterances: Sequence[Utterance], levels: int | None = None) -> list[Utterance]:
        """At the levels that the bundle generates, unless others are given."""
        levels, codes = levels or self.engine.levels(self.route()), self.tokens("acoustic", utterances)
        return self._rendered(
            "codec", levels, utterances, 1, lambda jobs: (codes(x.utterance)[:, :levels] for x in jobs)
        )

    def decoded_by(
        self, decoder: Codec, utterances: Sequence[Utterance], codes: Tokens, levels: int
    ) -> list[Utterance]:
        """Through another codec than the bundle's."""
        return self._rendered(
            "decoder",
            levels,
            utterances,
            1,
            lambda jobs: (codes(x.utterance)[:, :levels] for x in jobs),
            decoder,
        )

    def _requests(
        self, stages: Stages, utterances: Sequence[Utterance], prompt_seconds: float, seconds: float | None
    ) -> Callable[[Utterance, int], Request]:
        """With no `seconds`, to say each utterance again. A prompt is cut before it is tokenized."""
        engine, levels = self.engine, self.engine.levels(stages)
        prompts = {x.key: x.part(0, prompt_seconds) for x in utterances if prompt_seconds}
        heard, stream = prompts if seconds else by_key(utterances), engine.source_stream(stages[0])
        sources, known = self.tokens(stream, heard.values()), self.tokens("acoustic", prompts.values())
        rate = engine.streams["acoustic"].frame_rate
        frames = timegrid.frames_covering(prompt_seconds + seconds, rate) if seconds else None

        def request(utterance: Utterance, seed: int) -> Request:
            source = engine.source(stages[0], {stream: sources(heard[utterance.key])})
            codes = known(prompts[utterance.key]) if prompts else np.zeros((0, levels), np.int32)
            return Request(source, codes[:, :levels], frames, seed)

        return request

    def _generated(
        self, name: str, stages: Stages, utterances: Sequence[Utterance], samples: int, *times: Any
    ) -> list[Utterance]:
        request = self._requests(stages, utterances, *times)

        def codes(jobs: Sequence[_Job]) -> Iterable[Codes]:
            requests = [request(job.utterance, job.seed) for job in jobs]
            return (made for _, made in self.engine.run(stages, requests, self.settings))

        return self._rendered(name, (self.recipe(stages), times), utterances, samples, codes)

    def _speakers(self, acoustic: routes.Acoustic | None) -> Stages:
        stages = self.route(acoustic)
        if reason := routes.cannot_say_again(self.engine.layouts, stages):
            raise Unsupported(reason)
        return tuple(name for name in stages if name != "semantic")

    def said_again(
        self,
        utterances: Sequence[Utterance],
        samples: int,
        acoustic: routes.Acoustic | None = None,
        prompt_seconds: float = 0,
    ) -> list[Utterance]:
        """Acoustic generation. With a prompt, it goes on from each utterance's own start."""
        stages = self._speakers(acoustic)
        return self._generated("acoustic generation", stages, utterances, samples, prompt_seconds, None)

    def continued(
        self,
        utterances: Sequence[Utterance],
        samples: int,
        prompt_seconds: float = PROMPT_SECONDS,
        seconds: float = NEW_SECONDS,
    ) -> list[Utterance]:
        """Each with its prompt."""
        stages = self.route()
        if reason := routes.cannot_continue(self.engine.layouts, stages):
            raise Unsupported(reason)
        made = self._generated(
            "continuation", stages, utterances, samples, float(prompt_seconds), float(seconds)
        )
        return [x.part(0, prompt_seconds + seconds) for x in made]

    def run_times(
        self, utterances: Sequence[Utterance], acoustic: routes.Acoustic, prompt_seconds: float
    ) -> list[float]:
        """The seconds from tokens to codes, for each utterance alone, once all is compiled."""
        stages = self._speakers(acoustic)
        request = self._requests(stages, utterances, prompt_seconds, None)

        def once(utterance: Utterance) -> float:
            requests, started = [request(utterance, self._seed)], time.perf_counter()
            self.engine.run(stages, requests, self.settings)
            return time.perf_counter() - started

        recipe = self.recipe(stages), prompt_seconds, hosts.devices()
        done: Mapping[str, float] = self.work.each(
            "run time", recipe, by_key(utterances), lambda batch: (min(once(x), once(x)) for x in batch)
        )
        return [done[x.key] for x in utterances]
