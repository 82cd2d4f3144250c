"""What to tell users about an exception that the product did not raise itself."""

import errno
import os
import re
import traceback

from audiolm_jax import exits, files

# Orbax, ArrayRecord and safetensors keep the system's words, but not its numbers.
_FULL = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))))
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")


def explained(error: Exception) -> tuple[int, str]:
    """The exit status and the message. Only a bug gets a traceback."""
    trace = "".join(traceback.format_exception(error))
    if bucket := files.missing_bucket(error):
        return exits.REFUSED, f"There is no bucket {bucket}. Create it, or check its name."
    if full := _FULL.search(trace):
        return exits.CRASHED, f"Cannot write: {full[0].lower()}. Make room, and the same command goes on."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.match(str(error)):
        return exits.CRASHED, "There is not enough memory. Use a smaller batch, model or crop."
    if isinstance(error, OSError) and error.filename and error.strerror:
        return exits.CRASHED, f"Cannot use {error.filename}: {error.strerror.lower()}. Check that path."
    return exits.CRASHED, str(error) if isinstance(error, files.refusals()) else trace
