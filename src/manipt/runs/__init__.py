"""A run's settings, data and directory, and the construction of its method."""
