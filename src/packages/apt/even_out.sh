#!/bin/sh
# From format 2 on, this follows install.sh in the same shell.

# Java's trust store has the time at which each certificate was added. It ends in a SHA-1 of its well-known
# password, a fixed phrase and its content.
trust=/etc/ssl/certs/java/cacerts
if is_new "$trust" && perl -0777 -ne '
    my ($magic, $version, $count, $rest) = unpack "N3 a*", $_;
    exit 1 if $magic != 0xfeedfeed || $version != 2;
    my @entries;
    for (1 .. $count) {
        (my ($tag, $alias, undef, $type, $certificate), $rest) = unpack "N n/a a8 n/a N/a a*", $rest;
        exit 1 if $tag != 2;
        push @entries, pack "N n/a Q> n/a N/a", $tag, $alias, $ENV{SOURCE_DATE_EPOCH} * 1000, $type, $certificate;
    }
    print pack("N3", $magic, $version, $count), sort @entries;
' "$trust" >/dev/trust; then
    sum=$({ printf '\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite' && cat /dev/trust; } | sha1sum)
    perl -e 'print pack "H40", shift' "$sum" | cat /dev/trust - >"$trust"
fi
