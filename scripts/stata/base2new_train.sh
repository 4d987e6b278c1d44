#!/usr/bin/env bash
# Usage: base2new_train.sh DATASET SEED [--overwrite] [KEY VALUE ...]
exec bash "$(dirname "$0")/../run.sh" base2new_train StatA "$@"
