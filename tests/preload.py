"""Imported by the fork server of `processes`, so that its children share the start-up cost."""

import atexit
import gc
import pkgutil
from contextlib import suppress
from importlib import import_module

from manipt.models.open_clip_files import get_tokenizer

MODULES = (
    f"{__package__}.python_server",
    "manipt.training.engine",
    "manipt.training.execute",
    "charset_normalizer",
    "matplotlib.figure",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "torchvision.transforms",
)

for name in MODULES:
    with suppress(ImportError):  # TensorBoard is optional.
        import_module(name)
for package in map(import_module, ("manipt.trainers", "manipt.datasets")):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
get_tokenizer()
gc.freeze()  # A collection in a child would copy the pages of all these objects.
atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaks.
