"""The HTTP servers of `manipt label` and `manipt serve`, which need the extra `web`."""
