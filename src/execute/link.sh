#!/bin/sh
# Finishes a conda prefix: runs the post-link scripts, then compiles the packages that came without bytecode.
# The arguments are a name, a version and a build number for each script. The list of sources is on standard input.
set -eu

while [ $# -gt 0 ]; do
    PKG_NAME=$1 PKG_VERSION=$2 PKG_BUILDNUM=$3 "$(command -v bash || echo sh)" "$PREFIX/bin/.$1-post-link.sh" </dev/null >&2 || {
        echo "the post-link script of $1 failed; it has no network" >&2
        exit 1
    }
    shift 3
done
rm -f "$PREFIX/.messages.txt"

# A package may hold files that are not valid Python, and those are left as they are.
[ -z "$COMPILES" ] || "$PREFIX/bin/python" -s -W ignore -m compileall -qq --invalidation-mode checked-hash -i - || [ $? = 1 ]
