#!/usr/bin/env bash
# Shared by all scripts: run.sh PROTOCOL TRAINER DATASET SEED [arguments of `manipt train`]
# Reads DATA (default data), OUTPUT (default output), SHOTS (default 16) and CFG (default: the
# published recipe) from the environment.
set -euo pipefail

# An active environment comes first, then the one that `make` built.
venv=${VIRTUAL_ENV:-$(dirname "$0")/../.venv}
manipt=$venv/bin/manipt
if [[ -z ${VIRTUAL_ENV:-} && -x ${CONDA_PREFIX:-/nonexistent}/bin/manipt ]]; then
    manipt=$CONDA_PREFIX/bin/manipt
elif [[ ! -x $manipt ]] && ! manipt=$(command -v manipt); then
    echo "error: manipt is not installed here; run 'make install' in the checkout" >&2
    exit 1
fi

exec "$manipt" run --root "${DATA:-data}" --output "${OUTPUT:-output}" \
    --shots "${SHOTS:-16}" --recipe "${CFG:-}" "$@"
