"""A run's codec and encoder: pretrained, or trained by the run before all else."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from audiolm_jax.data.corpus import Corpus
from audiolm_jax.errors import UserError
from audiolm_jax.models.soundstream import SoundStreamTraining
from audiolm_jax.models.w2v_bert import W2vBertTraining
from audiolm_jax.pipeline import costs
from audiolm_jax.pipeline.pretrain import TokenizerJob, export_tokenizer, pretrain
from audiolm_jax.pipeline.run_config import RunConfig, TokenizerName
from audiolm_jax.storage import checkpoints, documents
from audiolm_jax.tokenizers.bucketed_encoder import check_layer
from audiolm_jax.tokenizers.interfaces import Codec
from audiolm_jax.tokenizers.registry import load_codec

TokenizerJobs = Mapping[TokenizerName, tuple[TokenizerJob, str]]
Make = Callable[[Callable[[], Corpus]], None]  # the corpus may not exist until then


class RunTokenizers:
    def __init__(self, out: Path, config: RunConfig, jobs: TokenizerJobs) -> None:
        self._out, self._config, self._jobs = out.absolute(), config, jobs
        self.codec = str(self._out / "codec") if "codec" in jobs else config.codec
        self.semantic = config.semantic
        if self.semantic and "encoder" in jobs:
            self.semantic = dataclasses.replace(self.semantic, encoder=str(self._out / "encoder"))
        self.settings: dict[str, Any] = {
            name: documents.to_json(job.model.stored)
            | job.trainer.identity
            | {"steps": job.trainer.train_steps}
            for name, (job, _) in jobs.items()
        }

    def _model[M](self, name: TokenizerName, kind: type[M]) -> M | None:
        if name not in self._jobs:
            return None
        job, _ = self._jobs[name]
        if not isinstance(job.model, kind) or job.semantic:
            raise UserError(f"RunConfig.{name}_recipe, {self._config.recipes[name]}, trains no {name}.")
        return job.model

    def estimator(self, seconds: float) -> costs.Estimator:
        """It refuses a level or a layer that will not exist: now, and not after training."""
        config, encoder = self._config, self._model("encoder", W2vBertTraining)
        codec = self._model("codec", SoundStreamTraining) or load_codec(self.codec)
        levels = codec.network.levels if isinstance(codec, SoundStreamTraining) else codec.levels
        if config.levels > levels:
            raise UserError(f"RunConfig.levels is {config.levels}, and the codec has 1 to {levels} levels.")
        if isinstance(codec, Codec) and not config.semantic:
            codec.require_semantic()
        if encoder and config.semantic:
            check_layer("The encoder", config.semantic.layer, 2 * encoder.network.network.layers)
        return costs.Estimator(seconds, config, encoder, codec)

    def _make(self, name: TokenizerName, corpus: Callable[[], Corpus]) -> None:
        job, config_text = self._jobs[name]
        pretrain(job, config_text, corpus())
        export_tokenizer(checkpoints.find(job.model_dir), self._out / name)

    def to_train(self, estimate: costs.Estimator) -> Iterator[tuple[TokenizerName, costs.Cost, Make]]:
        for name, (job, _) in self._jobs.items():
            if not (self._out / name).exists():
                latest = checkpoints.latest(job.model_dir)
                yield (
                    name,
                    estimate.pretrain(job, latest.step if latest else 0),
                    functools.partial(self._make, name),
                )
