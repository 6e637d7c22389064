#!/bin/sh
# gpgv for an apt that is answered from a lock. apt reads the verdict from descriptor 3.
#
# The real signature was checked when it was recorded. So it will do if its key has expired since, and it stands for
# the cut form of its release file, which the proxy has listed beside this script.

keyrings='' previous='' signature='' data=''
for word; do
    [ "$previous" != --keyring ] || keyrings="$keyrings --keyring $word"
    previous=$word signature=$data data=$word
done

is_cut() {
    sum=$(printf %s "$(cat "$data")" | sha256sum)
    grep -qx "${sum%% *}" "${0%/*}/cut-releases"
}

accept() {
    printf '[GNUPG:] GOODSIG %s mlimg\n[GNUPG:] VALIDSIG %s 2000-01-01 0 0 4 0 1 8 00 %s\n' "$1" "$1" "$1" >&3
    exit 0
}

with_gpgv() {
    verdict=$(/usr/bin/gpgv "$@" 3>&1 >/dev/null 2>&1)
    code=$?
    case $verdict in
    *BADSIG*)
        # gpgv says this only of a key that apt trusts for the repository.
        key=$(printf '%s\n' "$verdict" | sed -n -E 's/^\[GNUPG:\] (KEY_CONSIDERED|BADSIG) ([0-9A-F]+).*/\2/p' | head -n1)
        ! is_cut || accept "$key"
        ;;
    *EXPKEYSIG*)
        if [ -s "${0%/*}/is-replay" ]; then
            verdict=$(printf '%s\n' "$verdict" | sed -e '/KEYEXPIRED/d' -e 's/EXPKEYSIG/GOODSIG/')
            code=0
        fi
        ;;
    esac
    printf '%s\n' "$verdict" >&3
    exit $code
}

# Debian 13 has sqv alone, which prints the fingerprints of the keys with good signatures.
with_sqv() {
    unnamed=0000000000000000000000000000000000000000
    ! is_cut || accept $unnamed
    for policy in /etc/crypto-policies/back-ends/apt-sequoia.config /usr/share/apt/default-sequoia.config; do
        [ ! -f $policy ] || export SEQUOIA_CRYPTO_POLICY="${SEQUOIA_CRYPTO_POLICY:-$policy}"
    done
    # shellcheck disable=SC2086
    if said=$(/usr/bin/sqv $keyrings "$signature" "$data" 2>&1); then
        accept "$(printf '%s\n' "$said" | grep -Ex '[0-9A-F]{40,}' | head -n1)"
    fi
    case $said in
    *xpired* | *"not live"*) [ ! -s "${0%/*}/is-replay" ] || accept $unnamed ;;
    esac
    printf '[GNUPG:] BADSIG %s %s\n' $unnamed "$(printf %s "$said" | tr '\n' ' ')" >&3
    exit 1
}

if [ ! -f "$data" ]; then
    # apt asks which options there are.
    [ ! -x /usr/bin/gpgv ] || exec /usr/bin/gpgv "$@"
    echo --keyring
elif [ -x /usr/bin/gpgv ]; then
    with_gpgv "$@"
else
    with_sqv
fi
