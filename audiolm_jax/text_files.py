"""Text that people wrote."""

import io

from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location


def read(path: Location) -> str:
    """With or without a byte-order mark. Every kind of line ending comes back as a newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(path.read_bytes()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as that.") from error
