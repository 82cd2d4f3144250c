"""Every step from audio to samples. A rerun goes on where the last one stopped."""

import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from audiolm_jax import atomic
from audiolm_jax.data import spoken_grammar, voices
from audiolm_jax.data.corpus import Corpus, scan
from audiolm_jax.data.shards import Tokenizers
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation.sources import RUN_MANIFEST
from audiolm_jax.generation.parts import Parts, layouts_of
from audiolm_jax.generation.routes import cannot_continue, check_stages, route
from audiolm_jax.models.layout import StageName
from audiolm_jax.pipeline import costs, run_evaluation, samples, verdicts
from audiolm_jax.pipeline.export import export
from audiolm_jax.pipeline.fit_semantic import SemanticConfig, fit_semantic
from audiolm_jax.pipeline.run_config import RunConfig
from audiolm_jax.pipeline.run_tokenizers import RunTokenizers, TokenizerJobs
from audiolm_jax.pipeline.tokenize import tokenize
from audiolm_jax.pipeline.train import prepare, train
from audiolm_jax.pipeline.train_job import TrainJob
from audiolm_jax.storage import bundles, checkpoints, documents, records, tensors

log = logging.getLogger(__name__)

SPOKEN, RECORDS, MODELS = "corpus", "records", "models"

Jobs = Mapping[StageName, tuple[TrainJob, str]]


@dataclasses.dataclass(frozen=True)
class _Manifest:
    """What the tokens depend on. The stages check their own settings."""

    FORMAT: ClassVar[str] = "run"
    VERSION: ClassVar[int] = 1

    audio: str
    semantic: SemanticConfig | None
    codec: str
    levels: int
    trained: dict[str, Any]  # the settings of the tokenizers that the run trains, in the place of those named


class _Step(NamedTuple):
    name: str
    cost: costs.Cost
    action: Callable[[], None]


class _Run:
    """Each step looks at the disk to see whether it is done."""

    def __init__(
        self, out: Path, given: Corpus | None, config: RunConfig, jobs: Jobs, own: TokenizerJobs
    ) -> None:
        self._config, self._jobs = config, jobs
        self._given, self._tokenizers = given, RunTokenizers(out, config, own)
        self._spoken, self._semantic, self._records = (
            out / SPOKEN,
            out / "semantic_tokenizer",
            out / RECORDS,
        )
        self._bundle, self._samples = out / "bundle", out / "samples"
        source = self._given.fingerprint if self._given else f"{config.corpus_clips} built-in clips"
        self.manifest = _Manifest(
            source, config.semantic, config.codec, config.levels, self._tokenizers.settings
        )

    def _corpus(self) -> Corpus:
        return self._given or scan(self._spoken)

    def _speak(self) -> None:
        spoken_grammar.speak(self._spoken, self._config.corpus_clips)

    def _fit(self, config: SemanticConfig) -> None:
        fit_semantic(self._corpus(), self._semantic, config)

    def _tokenize(self) -> None:
        semantic = str(self._semantic) if self._config.semantic else None
        tokenizers = Tokenizers(semantic, self._tokenizers.codec, self._config.levels)
        tokenize(self._corpus(), self._records, tokenizers, least_fidelity=self._config.least_fidelity)

    def _require_own_bundle(self) -> None:
        if not (self._bundle / bundles.MANIFEST).exists():
            atomic.require_vacant(self._bundle)
        elif foreign := bundles.foreign_files(self._bundle):
            raise UserError(
                f"The bundle will be replaced, and this run did not make {foreign[0]}. Move that away."
            )

    def _export(self) -> None:
        self._require_own_bundle()  # again, since training may have taken days
        if outdated := (self._bundle / bundles.MANIFEST).exists():
            for name in samples.names(layouts_of(Parts(self._bundle).specs)):
                (self._samples / name).unlink(missing_ok=True)
        model_dirs = [job.model_dir for job, _ in self._jobs.values()]
        export(model_dirs, self._bundle, self._semantic, self._tokenizers.codec, replace=outdated)

    def _write_samples(self) -> None:
        written = records.Records(self._records)
        longest = max(written.segments("validation") or written.segments("train"), key=lambda s: s.length)
        sources = {r.source: r for split in self._corpus().splits.values() for r in split}
        samples.write_samples(
            self._bundle,
            sources[longest.source],
            self._samples,
            self._config.sample_seconds,
            self._config.prompt,
        )

    def steps(self, evaluate_on: Mapping[str, Any] | None) -> Iterator[_Step]:
        config = self._config
        seconds = (
            sum(self._given.seconds.values())
            if self._given
            else config.corpus_clips * spoken_grammar.SECONDS_PER_CLIP
        )
        verdicts.on_corpus(seconds, config.too_little)
        estimate = self._tokenizers.estimator(seconds)
        layouts = {name: estimate.spec(job).tokens for name, (job, _) in self._jobs.items()}
        check_stages(layouts)  # now, and not after hours of training
        if reason := cannot_continue(layouts, route(layouts)):
            raise UserError(f"{reason} to start its speech from. Add one to RunConfig.stages.")
        if not self._given and not spoken_grammar.is_spoken(self._spoken):
            voices.require_piper()
            yield _Step("speak", estimate.speak(), self._speak)
        for tokenizer, cost, make in self._tokenizers.to_train(estimate):
            yield _Step(f"train {tokenizer}", cost, functools.partial(make, self._corpus))
        if (semantic := self._tokenizers.semantic) and not self._semantic.exists():
            yield _Step("fit-semantic", estimate.fit(semantic), functools.partial(self._fit, semantic))
        if not (self._records / records.INDEX).exists():
            yield _Step("tokenize", estimate.tokenize(), self._tokenize)
        bundled = Parts(self._bundle).manifest.stages if (self._bundle / bundles.MANIFEST).exists() else {}
        jobs, outdated = [job for job, _ in self._jobs.values()], bundled.keys() != self._jobs.keys()
        for name, (job, config_text) in self._jobs.items():
            if latest := checkpoints.whole(job.model_dir):
                latest.require_same(prepare(job).description)  # now, and even if nothing is left to train
            left = job.trainer.train_steps - (latest.step if latest else 0)
            if left <= 0 and (best := checkpoints.best(job.model_dir)):
                wanted = best.step, tensors.fingerprint(best.read("weights"))
                stage = bundled.get(name)
                outdated |= not stage or (stage.step, stage.fingerprint) != wanted
            else:
                outdated = True
                yield _Step(
                    f"train {name}", estimate.train(job, left), functools.partial(train, job, config_text)
                )
        if outdated:
            self._require_own_bundle()
            yield _Step("export", estimate.export(jobs), self._export)
        names = samples.names(layouts)
        if outdated or not all((self._samples / name).exists() for name in names):
            yield _Step(
                "samples",
                estimate.samples(jobs, len(names) * config.sample_seconds),
                self._write_samples,
            )
        if evaluate_on is not None:
            run_evaluation.require_extras()
            action = functools.partial(run_evaluation.evaluate_run, self._bundle, evaluate_on)
            yield _Step("evaluate", estimate.evaluate(jobs), action)


def run(
    out: Path,
    given: Corpus | None,
    config: RunConfig,
    jobs: Jobs,
    tokenizer_jobs: TokenizerJobs,
    evaluate_on: Mapping[str, Any] | None = None,
) -> None:
    """With none `given`, on the built-in corpus. Each job comes with the text of its config.

    `evaluate_on` is the `audio` and `subset` that name the given corpus, or is empty for the built-in sets.
    """
    work, path = _Run(out, given, config, jobs, tokenizer_jobs), out / RUN_MANIFEST
    if not path.exists():
        atomic.require_vacant(out)
    elif (stored := documents.read(path, _Manifest)) != work.manifest:
        raise UserError(
            f"{out} holds a run on other audio or with other tokenizers "
            f"({documents.differences(stored, work.manifest)}). Choose another folder."
        )
    steps = list(work.steps(evaluate_on))
    if steps:
        log.info("%s", costs.table({step.name: step.cost for step in steps}))
    documents.write(path, work.manifest)
    try:
        for step in steps:
            started = time.perf_counter()
            step.action()
            gc.collect()  # the next step's models should reuse this one's memory
            log.info("Finished %s in %.0f s.", step.name, time.perf_counter() - started)
    finally:
        if list(out.iterdir()) == [path]:  # nothing was made, so the next try may have other settings
            path.unlink()
    for name, (job, _) in jobs.items():
        verdicts.on_stage(name, job.model_dir)
    log.info("Done. Listen to %s, or try: audiolm generate %s --out new.wav", out / "samples", out / "bundle")
