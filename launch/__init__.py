"""Launchers, to be run from a checkout: each starts one `audiolm` command on several hosts."""
