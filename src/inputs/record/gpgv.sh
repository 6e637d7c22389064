#!/bin/sh
# gpgv for apt during a replay. The signature was checked when it was recorded, so a key that has expired since will do.
# apt reads the verdict from descriptor 3.

verdict=$(/usr/bin/gpgv "$@" 3>&1 1>&2)
code=$?
case $verdict in
*BADSIG*) ;;
*EXPKEYSIG*)
    verdict=$(printf '%s\n' "$verdict" | sed -e '/KEYEXPIRED/d' -e 's/EXPKEYSIG/GOODSIG/')
    code=0
    ;;
esac
printf '%s\n' "$verdict" >&3
exit $code
