"""An argument parser whose errors are one line, like all others."""

import argparse
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    """An argument parser that omits the usage text from its errors."""

    def error(self, message: str) -> NoReturn:
        """Print `message` on one line, and exit with status 2."""
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")
