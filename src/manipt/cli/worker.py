"""Runs the jobs of `manipt reproduce` sequentially, so that they share one backbone.

Each line of standard input has the arguments of `_run_job` as JSON, and each line of standard
output is an exit status.
"""

import json
import os
import sys
import traceback

from manipt.utils.errors import RunMismatchError

from . import main


def _run_job(arguments: list[str], overwrite: bool, log_file: str) -> int:
    with open(log_file, "ab") as file:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        main(arguments)
    except SystemExit as system_exit:
        if overwrite and isinstance(system_exit.__context__, RunMismatchError):
            return _run_job([arguments[0], "--overwrite", *arguments[1:]], False, log_file)
        if isinstance(system_exit.code, str):
            print(system_exit.code, file=sys.stderr)
            return 1
        return system_exit.code or 0
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as replies:
        for line in sys.stdin:
            print(_run_job(*json.loads(line)), file=replies, flush=True)
