#!/bin/sh
# Does for the mounted driver what NVIDIA's container hooks do, under names that sort as theirs.
# Arguments: the driver's branch, its folders on a line each, then each link's target and place.
set -e
branch=$1
mkdir -p /etc/ld.so.conf.d
printf '%s\n' "$2" >/etc/ld.so.conf.d/00-nvcr-mlimg.conf
shift 2
while [ $# -gt 1 ]; do
    mkdir -p "$(dirname "$2")"
    ln -sfn "$1" "$2"
    shift 2
done
# Forward compatibility, but only where the image's libraries are newer than the host's.
for library in /usr/local/cuda/compat/libcuda.so.*.*; do
    own=${library##*.so.}
    if [ -e "$library" ] && [ -n "$branch" ] && [ "${own%%.*}" -gt "$branch" ]; then
        echo /usr/local/cuda/compat >/etc/ld.so.conf.d/00-compat-mlimg.conf
    fi
done
ldconfig
