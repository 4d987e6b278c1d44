"""The optimiser, the training step and the built-in engine's loop."""
