"""The papers' tables and figures, from the runs of an output tree."""
