"""What a training job would take on a slice, found without the slice.

The real step is lowered for the slice's platform. No compiler for that platform is at hand, so its memory and
collectives come from compiling the same step for as many virtual CPU devices.
"""

import dataclasses
import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh

from audiolm_jax import sharding
from audiolm_jax.errors import UserError
from audiolm_jax.layers import attend
from audiolm_jax.models.pretraining import Shapes
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.w2v_bert import W2vBertTraining
from audiolm_jax.pipeline import paper
from audiolm_jax.pipeline.collectives import collectives
from audiolm_jax.pipeline.fit_semantic import SemanticConfig
from audiolm_jax.pipeline.pretrain import TokenizerJob, resolved_model
from audiolm_jax.pipeline.run_config import RunConfig
from audiolm_jax.pipeline.train import prepare
from audiolm_jax.pipeline.train_job import TrainJob
from audiolm_jax.slices import GIB, Slice
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.registry import DEFAULT_CODEC
from audiolm_jax.training import memory
from audiolm_jax.training.logs import parameter_count
from audiolm_jax.training.steps import Steps, make_steps

_MIMI = Stream(Fraction(25, 2), 12, 2048, "")

Streams = Mapping[StreamName, Stream]
_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,  # the program never runs
    "xla_cpu_enable_concurrency_optimized_scheduler": False,  # order for memory, as accelerators do
}


@dataclasses.dataclass(frozen=True)
class Plan:
    slice: str
    chips: int
    mesh: dict[str, int]
    microbatches: int
    remat: bool
    attention: str
    parameters: int
    tokens_per_step: int
    flops_per_step: int
    bytes_per_chip: int
    state_bytes_per_chip: int  # the part that is weights and the optimizer's state
    chip_bytes: int
    collectives: dict[str, dict[str, int]]
    mfu: float
    seconds_per_step: float
    days: float

    @property
    def fits(self) -> bool:
        return self.bytes_per_chip <= self.chip_bytes

    def table(self) -> str:
        traffic = [
            f"{x['calls']} {kind} of {x['bytes'] / GIB:.2f} GiB in all"
            for kind, x in self.collectives.items()
        ]
        rows = {
            "Slice": f"{self.slice}: {self.chips} chips, as "
            + " x ".join(f"{n} {a}" for a, n in self.mesh.items()),
            "Parameters": f"{self.parameters:,}",
            "A step": f"{self.tokens_per_step:,} tokens, {self.flops_per_step / 1e12:,.2f} TFLOP",
            "Its form": f"num_microbatches = {self.microbatches}, remat = {self.remat}, attention by "
            f"{self.attention or 'nothing'}",
            "Memory a chip": f"{self.bytes_per_chip / GIB:.1f} of {self.chip_bytes / GIB:.0f} GiB, "
            f"{self.state_bytes_per_chip / GIB:.1f} of them weights and optimizer",
            "Collectives": "; ".join(traffic) or "none",
            "Projected time": f"{self.seconds_per_step:.3f} s a step and {self.days:.1f} days, "
            f"at {self.mfu:.0%} MFU",
        }
        return "\n".join(f"{name:16}{text}" for name, text in rows.items())


class Workload(NamedTuple):
    """Of one example, at the last step."""

    forms: tuple[memory.Form, ...]
    shapes: Shapes
    tokens: int
    flops: int

    @classmethod
    def of_stage(cls, spec: Spec) -> Self:
        shapes = spec.tokens.shapes
        tokens = shapes["targets"][0] + shapes.get("inputs", (0,))[0]
        shapes = shapes | ({"starts": shapes["targets"]} if spec.tokens.is_packed else {})
        return cls(
            memory.forms_of(spec),
            {name: (x, jnp.int32) for name, x in shapes.items()},
            tokens,
            spec.training_flops(),
        )

    def step_arguments(self, steps: Steps, batch_size: int) -> tuple[Any, ...]:
        """The shapes of what the trainer passes to a step."""
        batch = {
            name: jax.ShapeDtypeStruct((batch_size, *x), dtype) for name, (x, dtype) in self.shapes.items()
        }
        return steps.shapes, batch, jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((), jnp.int32)


def default_streams(config: RunConfig) -> Streams:
    """What a run's records will hold, with no tokenizer loaded."""
    semantic = config.semantic
    if (
        config.recipes
        or config.codec != DEFAULT_CODEC
        or (semantic and semantic.encoder != SemanticConfig.encoder)
    ):
        raise UserError("plan knows only the default tokenizers' rates. Tokenize, and plan each stage's job.")
    return config.streams(_MIMI.frame_rate, _MIMI.size)


def _workload(job: TrainJob | TokenizerJob, streams: Streams | None) -> Workload:
    """A stage with no records has the rates that it is pinned to, or else the default tokenizers'."""
    if isinstance(job, TokenizerJob):
        (model, _), last = resolved_model(job, "bfloat16"), job.trainer.train_steps
        shapes = model.shapes | dict.fromkeys(model.schedule(last), ((), jnp.float32))
        remat = isinstance(model, W2vBertTraining) and model.network.network.remat
        return Workload((memory.Form(model.build, remat),), shapes, model.frames, model.training_flops(last))
    if not streams and (job.records_dir or job.task_feature_lengths):
        return Workload.of_stage(prepare(job, dtype="bfloat16").spec)
    streams = streams or paper.RATES.get(job.token_rates, {**paper.STREAMS_USED, "acoustic": _MIMI})
    return Workload.of_stage(job.model.spec_without_records(streams, "bfloat16"))


def plan(job: TrainJob | TokenizerJob, target: Slice, mfu: float, streams: Streams | None = None) -> Plan:
    """It sets up JAX's devices, so nothing may have used JAX in this process."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", target.chips)
    config, chip, work = job.trainer, target.chip, _workload(job, streams)
    shape = sharding.mesh_shape(target.chips, config.fsdp_size, config.num_partitions)

    arguments = functools.partial(work.step_arguments, batch_size=config.batch_size)
    compile_as = functools.partial(memory.compiled, arguments=arguments, options=_COMPILER_OPTIONS)
    is_stage = isinstance(job, TrainJob)
    fit = (
        memory.fitted(work.forms, config, chip.memory, compile_as)
        if is_stage
        else compile_as(work.forms[0], config)
    )

    device = AbstractDevice(chip.kinds[0], chip.cores, chip.platform)
    mesh = AbstractMesh(shape, sharding.MESH_AXES, sharding.AXIS_TYPES, abstract_device=device)
    steps = make_steps(fit.form.build, dataclasses.replace(config, num_microbatches=fit.microbatches), mesh)
    with attend.paths_taken() as attention:
        steps.train.trace(*arguments(steps)).lower(lowering_platforms=(chip.platform,))

    flops = work.flops * config.batch_size
    seconds = flops / (target.chips * chip.flops * mfu)
    return Plan(
        slice=target.name,
        chips=target.chips,
        mesh=dict(mesh.shape),
        microbatches=fit.microbatches,
        remat=fit.form.remat,
        attention=", ".join(sorted(attention)),
        parameters=parameter_count(steps.variables),
        tokens_per_step=config.batch_size * work.tokens,
        flops_per_step=flops,
        bytes_per_chip=fit.bytes,
        state_bytes_per_chip=fit.compiled.memory_analysis().alias_size_in_bytes,
        chip_bytes=chip.memory,
        collectives={kind: x._asdict() for kind, x in collectives(fit.compiled.as_text()).items()},
        mfu=mfu,
        seconds_per_step=seconds,
        days=seconds * config.train_steps / 86400,
    )
