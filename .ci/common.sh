# Sourced by the scripts that set up a Debian machine.

# For steps that depend on a mirror.
patiently() { # COMMAND...
    local pause
    for pause in 5 30; do
        "$@" && return
        echo "'$*' failed; trying again in $pause seconds." >&2
        sleep "$pause"
    done
    "$@"
}

apt_install() { # PACKAGE...
    local apt=(apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3)
    # An update fails if any one source does, or another update is under way. The install shows whether that matters.
    "${apt[@]}" update || true
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

need() { # PROGRAM PACKAGE...
    command -v "$1" >/dev/null || patiently apt_install "${@:2}"
}
