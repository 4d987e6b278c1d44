#!/usr/bin/env bash
# Usage: SHOTS=4 few_shot.sh DATASET SEED [--overwrite] [KEY VALUE ...]
exec bash "$(dirname "$0")/../run.sh" few_shot TipAdapterF "$@"
