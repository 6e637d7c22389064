#!/bin/sh
# Runs the dpkg commands in `steps`, then evens out what maintainer scripts do differently each time.
set -eu
inputs=$0
exec >&2
cd "$inputs"
touch /dev/started

# No service may start.
policy=/usr/sbin/policy-rc.d
if [ -e "$policy" ] || [ -L "$policy" ]; then mv "$policy" /dev/policy-rc.d; fi
printf '#!/bin/sh\nexit 101\n' >"$policy"
chmod 755 "$policy"
today=$(($(date +%s) / 86400))

sh -e "$inputs/steps"

rm -f "$policy"
if [ -e /dev/policy-rc.d ] || [ -L /dev/policy-rc.d ]; then mv /dev/policy-rc.d "$policy"; fi

is_new() {
    [ -f "$1" ] && [ -n "$(find "$1" -cnewer /dev/started)" ]
}

# Older account tools write the day of the build, which may have become the next one.
if is_new /etc/shadow; then
    sed -i -E "s/^([^:]*:[^:]*:)($today|$((today + 1))):/\1$((SOURCE_DATE_EPOCH / 86400)):/" /etc/shadow
fi

# An empty file has systemd make an ID at first boot.
if is_new /etc/machine-id; then : >/etc/machine-id; fi

# git-lfs writes its settings in a random order.
if is_new /etc/gitconfig && settings=$(git config --system --get-regexp '^filter\.lfs\.'); then
    git config --system --remove-section filter.lfs
    printf '%s\n' "$settings" | sort | while read -r key value; do git config --system "$key" "$value"; done
fi

# Bytecode from maintainer scripts depends on the order of compiling, and may hold a time.
find / -xdev -name '*.pyc' -newer /dev/started -cnewer /dev/started -print0 >/dev/bytecode
if [ -s /dev/bytecode ]; then
    for python in /usr/bin/python3.[0-9] /usr/bin/python3.[0-9][0-9]; do
        if [ -x "$python" ]; then "$python" -S -c "$(cat "$inputs/compile.py")" redo </dev/bytecode; fi
    done
fi
