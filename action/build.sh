#!/usr/bin/env bash
# Builds $MANIFEST, if there is one, and writes the action's outputs.
set -euo pipefail
[ -n "$MANIFEST" ] || exit 0

options=(--locked)
case ${VERIFY,,} in
    true) options+=(--verify) ;;
    false) ;;
    *) echo "::error::verify must be true or false." >&2 && exit 2 ;;
esac
if [ -n "$PUSH" ]; then
    tag=
    if [[ ${PUSH##*/} == *:* ]]; then tag=:${PUSH##*:}; fi
    # A GitHub repository's name may have capitals, which a registry's may not.
    repository=${PUSH%"$tag"}
    repository=${repository,,}
    options+=("--push=$repository$tag")
    CACHE=${CACHE:-$repository-cache}
fi
if [ "${CACHE:-none}" != none ]; then options+=("--cache=$CACHE"); fi

digest=$(mlimg build "${options[@]}" -- "$MANIFEST")
echo "digest=$digest" >>"$GITHUB_OUTPUT"
if [ -n "$PUSH" ]; then echo "image=$repository@$digest" >>"$GITHUB_OUTPUT"; fi
