#!/bin/sh
# Asks the image's apt what it would do. The arguments are those of apt-get.
# The overlay that this runs in is thrown away.
set -eu
inputs=$0

apt_get() {
    apt-get -c "$inputs/apt.conf" -q -y "$@"
}

mkdir -p /tmp/lists/partial /tmp/cache/archives/partial /etc/apt/preferences.d /var/lib/dpkg
touch /var/lib/dpkg/status
apt_get update >&2

cp "$inputs/preferences" /etc/apt/preferences.d/00-mlimg
if ! apt_get --simulate "$@" >/tmp/plan 2>&1; then
    # An earlier pin may be what stands in the way.
    rm /etc/apt/preferences.d/00-mlimg
    apt_get --simulate "$@" >/tmp/plan 2>&1 || {
        cat /tmp/plan >&2
        exit 1
    }
fi
cat /tmp/plan
apt_get --print-uris "$@"
