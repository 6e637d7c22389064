#!/usr/bin/env bash
# Lets the runner's user make the sandbox, changing only what is in the way. If asked, it also frees disk space, and
# puts mlimg in the place of buildx.
set -euo pipefail

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --non-interactive "$@"; fi
}

if [ "$(id -u)" != 0 ]; then
    if grep -qsx 1 /proc/sys/kernel/apparmor_restrict_unprivileged_userns; then
        as_root sysctl --quiet kernel.apparmor_restrict_unprivileged_userns=0
    fi
    if ! command -v newuidmap >/dev/null; then
        { as_root apt-get update -q && as_root apt-get install -qy uidmap; } ||
            echo "::warning::uidmap cannot be installed, so this runner cannot build with apt packages."
    fi
fi
if [ "$FREE_DISK_SPACE" = true ] && [ "${RUNNER_ENVIRONMENT:-}" = github-hosted ]; then
    as_root rm -rf /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup /opt/ghc /opt/hostedtoolcache/CodeQL
fi
mlimg doctor
case ${BUILDX,,} in
    true) mlimg buildx install ;;
    false) ;;
    *) echo "::error::buildx must be true or false." >&2 && exit 2 ;;
esac
