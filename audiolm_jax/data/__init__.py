"""Corpora, tasks and the loader."""
