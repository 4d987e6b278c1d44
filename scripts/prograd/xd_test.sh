#!/usr/bin/env bash
# Usage: xd_test.sh DATASET SEED [--overwrite] [KEY VALUE ...]
exec bash "$(dirname "$0")/../run.sh" xd_test ProGrad "$@"
