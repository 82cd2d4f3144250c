"""Tokenizes shards as an Apache Beam pipeline."""

import functools
import importlib
from collections.abc import Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from audiolm_jax.data.shards import Encoders, Tokenizers
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket
from audiolm_jax.pipeline.tokenize import ShardJob

# The name DirectRunner now stands for Prism, which downloads a program when it starts.
_DIRECT_RUNNER = "FnApiRunner"

_load = functools.cache(Tokenizers.load)  # once in each worker process


def _run(job: ShardJob, tokenizers: Tokenizers, modules: Sequence[str]) -> None:
    for name in modules:
        importlib.import_module(name)
    job.run(_load(tokenizers))


class BeamRunner:
    def __init__(self, arguments: Sequence[str], modules: Sequence[str], places: Sequence[Location]) -> None:
        """`arguments` are Beam's own flags. Workers import `modules`, and read or write `places`."""
        self.options, self._modules = PipelineOptions(list(arguments)), list(modules)
        standard = self.options.view_as(StandardOptions)
        if (standard.runner or "direct").lower().removesuffix("runner") == "direct":
            standard.runner = _DIRECT_RUNNER
        local = [place for place in places if not in_bucket(place)]
        if local and "dataflow" in standard.runner.lower():
            raise UserError(f"Dataflow's workers cannot reach {local[0]}. Use a gs:// path.")

    def __call__(self, jobs: Sequence[ShardJob], tokenizers: Tokenizers, loaded: Encoders) -> None:
        if jobs:
            with beam.Pipeline(options=self.options) as pipeline:
                _ = pipeline | beam.Create(jobs) | "Tokenize" >> beam.Map(_run, tokenizers, self._modules)
