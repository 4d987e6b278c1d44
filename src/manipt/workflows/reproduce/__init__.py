"""The papers' protocols as grids of jobs, and the ways to run them."""
