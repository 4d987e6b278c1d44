#!/usr/bin/env bash
# Usage: base2new_all.sh DATASET SEED [--overwrite] [KEY VALUE ...]
exec bash "$(dirname "$0")/../run.sh" base2new_all PromptKD "$@"
