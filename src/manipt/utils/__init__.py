"""Errors, files, logging, seeds and processes. Nothing here depends on CLIP."""
