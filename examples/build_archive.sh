#!/bin/bash
# Fills an archive ahead of time, for an image or a CI cache: build_archive.sh FOLDER train.py [ARGUMENT ...]
set -euo pipefail
mkdir -p "$1"
export COMPILE_ONCE_ARCHIVE=$(realpath "$1")
shift
# The node's caches start empty, so that the run builds all that it needs and the archive gets it.
export COMPILE_ONCE_CACHE_DIR=$(mktemp -d)
trap 'rm -rf "$COMPILE_ONCE_CACHE_DIR"' EXIT
compile-once run "$@"
compile-once cache verify --archive "$COMPILE_ONCE_ARCHIVE"
chmod -R a+rX,go-w "$COMPILE_ONCE_ARCHIVE"
