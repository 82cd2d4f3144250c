"""Check, on every host, that the devices are the expected ones and that a folder can be written."""

import argparse
import logging

from audiolm_jax.errors import UserError
from audiolm_jax.paths import location

EXAMPLE = "check --platform tpu --devices 16 --writable gs://my-bucket/models"

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", required=True, choices=["tpu", "gpu", "cpu"])
    parser.add_argument("--devices", type=int, required=True, help="over all hosts")
    parser.add_argument("--writable", type=location, action="append", default=[], metavar="DIR")


def execute(flags: argparse.Namespace) -> None:
    import jax

    from audiolm_jax import hosts

    if (jax.default_backend(), jax.device_count()) != (flags.platform, flags.devices):
        raise UserError(
            f"JAX sees {hosts.devices()}, and not the expected {flags.devices} x {flags.platform}."
        )
    for folder in flags.writable:
        hosts.require_shared(folder)
    log.info("JAX sees %s%s.", hosts.devices(), "".join(f", and can write to {x}" for x in flags.writable))
