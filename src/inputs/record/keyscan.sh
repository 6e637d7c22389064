#!/bin/sh
# ssh-keyscan for a recorded step. The proxy runs the real one, so that its answer can be pinned.
set -eu

path="/keyscan?$(printf %s "$*" | tr ' ' +)"
if ! command -v bash >/dev/null; then
    exec wget -qO- "http://ssh.invalid$path"
fi
# shellcheck disable=SC2016
exec bash -euc '
    exec 3<>/dev/tcp/ssh.invalid/80
    printf "GET %s HTTP/1.0\r\nHost: ssh.invalid\r\n\r\n" "$0" >&3
    read -r _ status _ <&3
    [ "$status" = 200 ]
    while read -r line && [ ${#line} -gt 1 ]; do :; done <&3
    cat <&3' "$path"
