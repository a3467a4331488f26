#!/bin/bash
# Fills an archive ahead of time, for an image or a CI cache: [RANKS=8] build_archive.sh FOLDER train.py [ARGUMENT ...]
set -euo pipefail
mkdir -p "$1"
export COMPILE_ONCE_ARCHIVE=$(realpath "$1")
shift
export COMPILE_ONCE_BASE_ARCHIVES= COMPILE_ONCE_ARCHIVE_READ_ONLY=0  # An image may have set these.
# The node's caches start empty, so that the run builds all that it needs and the archive gets it.
export COMPILE_ONCE_CACHE_DIR=$(mktemp -d)
trap 'rm -rf "$COMPILE_ONCE_CACHE_DIR"' EXIT
if [ "${RANKS:-1}" = 1 ]; then
    compile-once run "$@"
else
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$RANKS" -m compile_once run "$@"
fi
compile-once cache verify --archive "$COMPILE_ONCE_ARCHIVE"
chmod -R a+rX,go-w "$COMPILE_ONCE_ARCHIVE"
