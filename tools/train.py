"""CoOp's entry point: the same as `manipt train`."""

import sys

from manipt.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
