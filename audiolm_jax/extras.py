"""The optional dependencies."""

import importlib.util

from audiolm_jax.errors import UserError


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"{purpose} needs {module}. Install the extra {extra}, as in: pip install '.[{extra}]'"
            )
