#!/bin/sh
set -u
failed=0

# Usage: expect CONVERSION NUMBER RESULT
expect() {
    got=$(sh convert.sh "$1" "$2")
    if [ "$got" != "$3" ]; then
        echo "FAIL: $1 $2 gave $got, and should give $3"
        failed=1
    fi
}

for tests in tests/*.sh; do
    # shellcheck source=/dev/null
    . "./$tests"
done
[ "$failed" = 0 ] && echo "all conversions are right"
