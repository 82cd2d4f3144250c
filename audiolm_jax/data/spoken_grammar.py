"""The built-in corpus: sentences of the grammar, spoken by three Piper voices."""

import importlib.util
import itertools
import os
from pathlib import Path

import numpy as np
from tqdm import tqdm

from audiolm_jax import atomic, audio
from audiolm_jax.data.grammar import Grammar
from audiolm_jax.errors import UserError
from audiolm_jax.storage.pretrained import hub_file

VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "john": "en/en_US/john/medium/en_US-john-medium",
    "cori": "en/en_GB/cori/high/en_GB-cori-high",
}
_TURNS = ("ljspeech", "john", "cori", "ljspeech", "john", "ljspeech", "john")  # cori takes six times as long
MOST_CLIPS = 5000  # the grammar must not run out of new sentences
SECONDS_PER_CLIP = 6.8  # on average
_SENTENCES_PER_CLIP = 3
_PAUSE_SECONDS = 0.1


def require_piper() -> None:
    if importlib.util.find_spec("piper") is None:
        raise UserError('The built-in corpus needs Piper. Run pip install ".[demo]", or pass --audio.')


def is_spoken(out: Path) -> bool:
    return all((out / name).exists() for name in VOICES)


def _speak_voice(voice_file: str, clips: list[list[str]], folder: Path, progress: tqdm) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use to its makers
    import piper

    model, config = (hub_file("rhasspy/piper-voices", voice_file + end) for end in (".onnx", ".onnx.json"))
    voice = piper.PiperVoice.load(model, config)
    # With no noise a word sounds much the same each time, and so takes fewer examples to learn.
    settings = piper.SynthesisConfig(volume=0.7, noise_scale=0, noise_w_scale=0)
    pause = np.zeros(round(_PAUSE_SECONDS * voice.config.sample_rate), np.float32)
    for index, sentences in enumerate(clips):
        text = " ".join(f"{sentence.capitalize()}." for sentence in sentences)
        parts = [
            part for chunk in voice.synthesize(text, settings) for part in (chunk.audio_float_array, pause)
        ]
        audio.write_audio(folder / f"{index:04d}.flac", np.concatenate(parts), voice.config.sample_rate)
        atomic.write_text(folder / f"{index:04d}.txt", text + "\n")
        progress.update()


def speak(out: Path, clips: int, skip: int = 0) -> None:
    """Writes <voice>/<number>.flac, each with its transcript. A voice that is there already is kept.

    With `skip`, no sentence is among those of a corpus of that many clips.
    """
    require_piper()
    sentences = Grammar().sentences((skip + clips) * _SENTENCES_PER_CLIP, seed=0)[
        skip * _SENTENCES_PER_CLIP :
    ]
    scripts = [
        sentences[at : at + _SENTENCES_PER_CLIP] for at in range(0, len(sentences), _SENTENCES_PER_CLIP)
    ]
    with tqdm(desc="speak", total=clips, unit="clip", disable=None) as progress:
        for name, voice_file in VOICES.items():
            share = [script for script, turn in zip(scripts, itertools.cycle(_TURNS)) if turn == name]
            if (out / name).exists():
                progress.update(len(share))
                continue
            with atomic.new_folder(out / name) as draft:
                _speak_voice(voice_file, share, draft, progress)
