"""The most that any input may ask for. Each lies well above real use, and docs/limits.md lists them."""

from audiolm_jax.errors import UserError

SECONDS = 3600  # of a prompt, and of new audio
OUTPUTS, BATCH_SECONDS = 4096, 10 * 3600  # of one call to generate
SAMPLE_RATES = 1000, 768_000
CHANNELS = 64
FRAME_RATES = 1, 1000
LEVELS, CODES = 64, 2**16
LAYERS, WIDTH, KERNEL = 256, 16_384, 255
POSITIONS = 32_768  # of one example
EXAMPLES = 2**16  # in a training batch
SETTING = 10**6  # any number in a tokenizer's config
WINDOW = 4096  # frames that a codec's attention looks back
MANIFEST_BYTES = 2**24


def require_within(what: str, value: float, bounds: tuple[float, float], advice: str) -> None:
    if not bounds[0] <= value <= bounds[1]:
        raise UserError(
            f"{what} is {value:,}, and must be from {bounds[0]:,} to {bounds[1]:,}. {advice}".strip()
        )
