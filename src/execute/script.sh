#!/bin/bash
# Runs a step's commands, then collects its wheels and outputs. `run`, the log and the lists of
# globs are in the folder $1. If there is a second argument, a failure opens a shell.
folder=$1

collect() {
    local IFS='' glob found
    matches=()
    shopt -s nullglob globstar
    while read -r -d '' glob; do
        # shellcheck disable=SC2206 # It is to be expanded as a glob, and with no IFS it is not split.
        found=($glob)
        if [ ! -e "${found[0]}" ] && [ ! -L "${found[0]}" ]; then
            echo "nothing in $PWD matches \`$glob\` in \`$1\`"
            return 1
        fi
        matches+=("${found[@]}")
    done <"$folder/$1"
}

work() {
    # shellcheck disable=SC2016 # The inner shell expands these.
    bash -c 'set -Eeo pipefail; trap '\''echo "failed: $BASH_COMMAND" >&2'\'' ERR; . "$0"' "$folder/run" || return
    collect wheels || return
    [ ${#matches[@]} = 0 ] || cp -L -t "$folder" -- "${matches[@]}" || return
    collect outputs || return
    [ ${#matches[@]} = 0 ] || TAR_OPTIONS='' tar -Pcf "$folder/outputs.tar" --sort=name -- "${matches[@]}"
}

work </dev/null >>"$folder/log" 2>&1
code=$?
if [ $code != 0 ] && [ $# -gt 1 ]; then
    # Lets the log's last lines reach the screen first.
    sleep 0.3
    echo "It failed with exit code $code. This shell is where it stopped; \`bash -e $folder/run\` runs it again."
    PS1='(debug) \w# ' bash --norc -i
fi
exit $code
