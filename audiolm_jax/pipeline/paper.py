"""The AudioLM paper's setting, and how a run departs from it."""

from collections.abc import Iterator
from fractions import Fraction

from audiolm_jax.data.tasks import CROP_SECONDS
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import STREAMS, TokenLayout
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.training.config import TrainerConfig

STREAMS_USED: dict[StreamName, Stream] = {
    "semantic": Stream(Fraction(25), 1, 1024, ""),
    "acoustic": Stream(Fraction(50), 12, 1024, ""),
}


def _rates(stream: Stream) -> str:
    return f"{float(stream.frame_rate):g} Hz x {stream.levels} x {stream.size}"


def _differences(settings: dict[str, tuple[object, object]]) -> Iterator[str]:
    return (f"{name} {ours}, not {theirs}" for name, (ours, theirs) in settings.items() if ours != theirs)


def _other_rates(tokens: TokenLayout) -> list[str]:
    names = STREAMS[tokens.stage]
    return list(
        _differences({f"{n} tokens of": (_rates(tokens.stream(n)), _rates(STREAMS_USED[n])) for n in names})
    )


def require_rates(tokens: TokenLayout) -> None:
    if other := _other_rates(tokens):
        raise UserError(
            f"The recipe is for the paper's token rates, and the records have {'; '.join(other)}. To train "
            "on them anyway, add --gin.TOKEN_RATES=any."
        )


def departures(spec: StageSpec, trainer: TrainerConfig) -> list[str]:
    """In what the paper states. It names no optimizer, and its tokenizers' weights are not public."""
    tokens, network = spec.tokens, spec.network
    settings: dict[str, tuple[object, object]] = {
        "layout": (tokens.layout, "paper"),
        "coarse levels": (tokens.coarse_levels or 4, 4),
        "crops of": (f"{float(tokens.frames / tokens.frame_rate):g} s", f"{CROP_SECONDS[tokens.stage]:g} s"),
        "layers": (network.layers, 12),
        "width": (network.width, 1024),
        "heads": (network.heads, 16),
        "feed-forward width": (network.mlp_width, 4096),
        "dropout": (network.dropout_rate, 0.1),
        "batch": (trainer.batch_size, 256),
        "steps": (trainer.train_steps, 1_000_000),
    }
    return ["other tokenizer weights", *_other_rates(tokens), *_differences(settings)]
