"""The state and the logic of `manipt label`, without any HTTP."""
