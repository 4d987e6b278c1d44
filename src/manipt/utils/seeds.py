"""Randomness that is a function of the seed and an index, also with several runs in threads.

A method samples from torch's default generators, which all threads share. So each run has a
`RandomStream`, whose state the default generator uses for one construction or one step at a time.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_default_generator_lock = threading.RLock()
_deterministic_lock = threading.Lock()
_deterministic_block_count = 0  # in all threads
_previous_deterministic_settings = (0, True)


def derive_seed(*components: int) -> int:
    """Return an independent seed for `components`, such as a run's seed and an epoch."""
    return int(np.random.SeedSequence([len(components), *components]).generate_state(1)[0])


class RandomStream:
    """The state of a CPU generator that belongs to one run.

    Args:
        seed: Gives the same numbers as `torch.manual_seed(seed)`.
    """

    def __init__(self, seed: int) -> None:
        self._state = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make torch's default CPU generator continue this stream inside the block.

        Other streams wait until the block ends. The caller's random state is then restored.
        """
        with _default_generator_lock, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._state)
            yield
            self._state = torch.get_rng_state()


def use_seed(seed: int) -> AbstractContextManager[None]:
    """Activate a new `RandomStream` of `seed` for one block."""
    return RandomStream(seed).activate()


class ThreadLocalGenerator(TorchFunctionMode):
    """Passes a private generator to the random functions that image transforms call.

    It applies only to the thread that enters it, and takes no lock. Features of crops are cached
    by their seed, so no other code in the process may influence them.

    Args:
        seed: Gives the same numbers as `torch.manual_seed(seed)`.
    """

    RANDOM_FUNCTIONS = frozenset([torch.rand, torch.randint, torch.randperm, torch.Tensor.uniform_])

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self.RANDOM_FUNCTIONS:
            return func(*args, **{"generator": self._generator, **(kwargs or {})})
        return func(*args, **(kwargs or {}))


@contextmanager
def use_deterministic_algorithms(strict: bool = True) -> Iterator[None]:
    """Select deterministic kernels inside the block; by default, CUDA's fused attention is not.

    The setting is global to the process, so it is restored when the last thread's block ends.

    Args:
        strict: Whether an operation without such a kernel raises an error, and not a warning.
    """
    global _deterministic_block_count, _previous_deterministic_settings
    settings: Any = torch.utils.deterministic
    with _deterministic_lock:
        if not _deterministic_block_count:
            mode = torch.get_deterministic_debug_mode()
            _previous_deterministic_settings = mode, settings.fill_uninitialized_memory
        _deterministic_block_count += 1
        torch.set_deterministic_debug_mode("error" if strict else "warn")
        settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        with _deterministic_lock:
            _deterministic_block_count -= 1
            if not _deterministic_block_count:
                mode, settings.fill_uninitialized_memory = _previous_deterministic_settings
                torch.set_deterministic_debug_mode(mode)
