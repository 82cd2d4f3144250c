"""Download and unpack a public corpus. A rerun goes on where it stopped."""

import argparse

from audiolm_jax.paths import location

EXAMPLE = "download librispeech/dev-clean --out corpora"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help="such as libri-light/small, libri-light/unlab-60k, librispeech/dev-clean or maestro",
    )
    parser.add_argument("--out", type=location, required=True, metavar="DIR")
    parser.add_argument("--url", help="of one archive, on a mirror")
    parser.add_argument(
        "--checksum", metavar="ALGORITHM:HEX", help="of that archive; default: the published one"
    )


def execute(flags: argparse.Namespace) -> None:
    from audiolm_jax.data.archives import chosen
    from audiolm_jax.pipeline.download import download

    for archive in chosen(flags.names, flags.url, flags.checksum):
        download(archive, flags.out)
