"""Configures the C allocator of a command's process. Library calls do not change it."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # the names and numbers of glibc's malloc.h


def keep_freed_memory() -> None:
    """Make glibc's allocator retain freed memory for reuse.

    By default it returns each batch's activations to the OS, and the next batch waits while the
    same pages are mapped and zeroed again. Tensors over 32 MB are still returned.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**30)
