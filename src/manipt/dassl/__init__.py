"""Importing this package registers every method as a Dassl trainer.

In a CoOp checkout, add `import manipt.dassl` to train.py, and `manipt.dassl.extend_cfg(cfg)` after
its call of `extend_cfg(cfg)`.
"""

import logging

from manipt.utils.errors import ManiptError, format_one_line

try:
    import dassl.engine  # noqa: F401
except ImportError as error:

    class DasslImportError(ManiptError, ImportError): ...

    raise DasslImportError(
        f"cannot import Dassl ({format_one_line(error)}); clone https://github.com/KaiyangZhou/"
        "Dassl.pytorch and add it to PYTHONPATH, as docs/dassl.md shows"
    ) from None

from .registration import accept_integers_for_floats, extend_cfg, register_trainers

__all__ = ["extend_cfg"]

logging.disable(logging.NOTSET)  # Importing Dassl switches logging off for the whole process.
register_trainers()
accept_integers_for_floats()
