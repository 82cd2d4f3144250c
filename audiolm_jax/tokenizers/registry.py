"""Loads a codec or an encoder by the `model_type` in its config.json. Users may add to both tables."""

from collections.abc import Callable, Mapping

from audiolm_jax import limits, runtime
from audiolm_jax.errors import UserError
from audiolm_jax.paths import AnyPath
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.tokenizers import wav2vec2
from audiolm_jax.tokenizers.dac import Dac
from audiolm_jax.tokenizers.encodec import Encodec
from audiolm_jax.tokenizers.interfaces import Codec, Encoder, Tokenizer
from audiolm_jax.tokenizers.mimi import Mimi
from audiolm_jax.tokenizers.own_w2v_bert import OwnW2vBert
from audiolm_jax.tokenizers.soundstream import SoundStream
from audiolm_jax.tokenizers.w2v_bert import W2vBert

DEFAULT_CODEC, DEFAULT_LEVELS = "kyutai/mimi", 12

CODECS: dict[str, Callable[[Pretrained], Codec]] = {
    "mimi": Mimi,
    "dac": Dac,
    "encodec": Encodec,
    "soundstream": SoundStream,
}
ENCODERS: dict[str, Callable[[Pretrained, int, runtime.ComputeType], Encoder]] = {
    "wav2vec2-bert": W2vBert,
    "w2v-bert": OwnW2vBert,
    **dict.fromkeys(wav2vec2.MODEL_TYPES, wav2vec2.Wav2Vec2),
}


def _find[Loader](name: AnyPath, loaders: Mapping[str, Loader], kind: str) -> tuple[Loader, Pretrained]:
    runtime.enable_compilation_cache()
    source = Pretrained(name)
    model_type = source.config.get("model_type", "nameless")
    if str(model_type) not in loaders:
        raise UserError(f"{name} is a {model_type} model, which is no known {kind} ({', '.join(loaders)}).")
    return loaders[model_type], source


def _checked[T: Tokenizer](tokenizer: T) -> T:
    advice = "Use another tokenizer."
    limits.require_within(
        f"The sample rate of {tokenizer.name}", tokenizer.sample_rate, limits.SAMPLE_RATES, advice
    )
    limits.require_within(
        f"The frame rate of {tokenizer.name}", tokenizer.frame_rate, limits.FRAME_RATES, advice
    )
    return tokenizer


def load_codec(name: AnyPath) -> Codec:
    """A codec from the Hugging Face hub or from a folder."""
    loader, source = _find(name, CODECS, "codec")
    return _checked(loader(source))


def load_encoder(name: AnyPath, layer: int = 15, dtype: runtime.ComputeType = "float32") -> Encoder:
    """An encoder from the Hugging Face hub or from a folder. Layers past `layer` are never read."""
    loader, source = _find(name, ENCODERS, "encoder")
    return _checked(loader(source, layer, dtype))
