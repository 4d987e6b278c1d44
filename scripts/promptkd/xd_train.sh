#!/usr/bin/env bash
# Usage: xd_train.sh imagenet SEED [--overwrite] [KEY VALUE ...]
exec bash "$(dirname "$0")/../run.sh" xd_train PromptKD "$@"
