#!/bin/sh
# Usage: sh convert.sh CONVERSION NUMBER
set -eu
for library in "$(dirname "$0")"/lib/*.sh; do
    # shellcheck source=/dev/null
    . "$library"
done
"$1" "$2"
