"""Data set and trainer YAML files, ManiPT's ablations, and the demo's descriptions."""
