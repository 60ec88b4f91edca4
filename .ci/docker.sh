#!/usr/bin/env bash
# Gives the Docker tests a daemon and a base image on a Debian machine that cannot reach an image registry.
# Needs root unless both exist already. Safe to run again.
set -euo pipefail

image=rollprobe-base:bookworm
log=/var/log/rollprobe-dockerd.log
PATH=$PATH:/usr/sbin:/sbin

need() { # PROGRAM PACKAGE
    command -v "$1" >/dev/null && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$2" >/dev/null
}

answers() { timeout 10 docker info >/dev/null 2>&1; }

if ! answers; then
    need dockerd docker.io
    # A daemon that was killed leaves pid files, and their numbers may belong to other programs by now.
    for file in /var/run/docker.pid /var/run/docker/containerd/containerd.pid; do
        [[ -f $file ]] || continue
        grep -qsxE 'dockerd|containerd' "/proc/$(<"$file")/comm" &&
            ! grep -qs '^State:.Z' "/proc/$(<"$file")/status" || rm "$file"
    done
    # The sandboxes have no network, so the daemon can leave the machine's bridges and firewall alone.
    setsid dockerd --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
        </dev/null >"$log" 2>&1 &
    for _ in {1..90}; do
        answers && break
        sleep 1
    done
    if ! answers; then
        echo "The Docker daemon did not start:" >&2
        tail -n 20 "$log" >&2
        exit 1
    fi
fi

if ! docker image inspect "$image" >/dev/null 2>&1; then
    need debootstrap debootstrap
    # Only the finished tree is imported, so an interrupted run leaves no broken image behind.
    root=$(mktemp -d)
    trap 'rm -rf --one-file-system "$root"' EXIT
    chmod 755 "$root"
    debootstrap --variant=minbase --include=git,python3,python3-pytest bookworm "$root" >/dev/null
    rm -f "$root"/var/cache/apt/archives/*.deb
    tar -C "$root" -c . | docker import - "$image" >/dev/null
fi
echo "Docker is ready, with the image $image."
