"""Tests that a command reuses freed memory, measured in page faults instead of time."""

import platform
import subprocess
import sys

import pytest

# A batch's activations are freed together, which is when glibc returns them to the system.
ALLOCATION_SCRIPT = """
import resource, sys
from manipt.cli import main

if sys.argv[1:]:
    try:
        main(sys.argv[1:])
    except SystemExit:
        pass
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 2**22 for _ in range(32)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def count_page_faults(*command):
    return int(subprocess.check_output([sys.executable, "-c", ALLOCATION_SCRIPT, *command]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_command_keeps_freed_memory_and_an_import_does_not(tmp_path):
    assert 10 * count_page_faults("report", str(tmp_path)) < count_page_faults()
