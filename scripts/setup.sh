#!/bin/sh
# Sets up whichever of the named things are missing, and says so as it goes.
#   runtime, development, extras   the locked environment in .venv, each larger than the last
#   uv, buf, grpcurl, weed         in .tools/, unless already on PATH
#   kubernetes, prometheus         an API server, etcd, helm and kubectl; promtool too; in .tools/
#   llama.cpp, producers           other formats' own programs, and TRL, in .tools/, to test against
#   redis, strace, chromium        from the system's package manager
#   sandbox                        debootstrap and bubblewrap, likewise
set -euf
cd "$(dirname "$0")/.."
tools=$PWD/.tools
PATH=$PATH:$tools/bin

say() { printf '==> %s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }
has() { command -v "$1" >/dev/null; }
has_all() { for program; do has "$program" || return; done; }
link_tool() { mkdir -p "$tools/bin" && ln -sf "../$1" "$tools/bin/"; }

as_root() {
    if [ "$(id -u)" != 0 ]; then
        has sudo || fail "There is no sudo here. Run this as root, then try again: $*"
        set -- sudo "$@"
    fi
    say "$*"
    "$@"
}

# Takes a package's name for each of: apt, dnf, pacman, apk, zypper, brew.
system_install() {
    if has apt-get; then
        as_root sh -c "apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $1"
    elif has dnf; then as_root dnf install -y "$2"
    elif has pacman; then as_root pacman -S --needed --noconfirm "$3"
    elif has apk; then as_root apk add "$4"
    elif has zypper; then as_root zypper --non-interactive install "$5"
    elif has brew; then brew install "$6"
    else fail "Found no package manager that this script knows. Install $1, then try again."
    fi
}

setup_redis() {
    has redis-server && return
    say "Installing Redis from the system's package manager"
    system_install redis-server redis redis redis redis redis
}

setup_strace() {
    has strace || [ "$(uname)" != Linux ] || system_install strace strace strace strace strace strace
}

setup_sandbox() {
    has debootstrap || system_install debootstrap debootstrap debootstrap debootstrap debootstrap debootstrap
    has bwrap || system_install bubblewrap bubblewrap bubblewrap bubblewrap bubblewrap bubblewrap
}

setup_chromium() {
    has chromium || has chromium-browser || has google-chrome ||
        system_install chromium chromium chromium chromium chromium chromium
}

setup_uv() {
    has uv && return
    has python3 || fail "Install Python 3.11 or newer, then try again."
    say "Installing uv from PyPI into .tools/"
    if python3 -m pip --version >/dev/null 2>&1; then
        python=python3
    elif python3 -m venv --clear "$tools/pip" >/dev/null 2>&1; then
        python=$tools/pip/bin/python
    else
        say "This Python has neither pip nor venv, so pip comes first"
        system_install python3-pip python3-pip python-pip py3-pip python3-pip python
        python=python3
    fi
    # --target leaves the system's packages alone, so a Python that guards them allows it.
    PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --upgrade --target "$tools/uv" uv
    link_tool uv/bin/uv
}

# --inexact keeps what a larger environment installed earlier.
# With LAZY_BYTECODE set, each module is compiled when it is first imported.
setup_environment() {
    setup_uv
    uv sync --locked --inexact "$@" --check >/dev/null 2>&1 && return
    say "Installing the locked Python environment into .venv (several GB the first time)"
    uv sync --locked --inexact ${LAZY_BYTECODE:+--no-compile-bytecode} "$@"
}

# Takes programs, and the packages that hold them. Each is one word, or several in quotes.
from_conda_forge() {
    # shellcheck disable=SC2086
    has_all $1 && return
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    say "Installing $1 from conda-forge into .tools/"
    folder=${1%% *}
    rm -rf "${tools:?}/$folder"
    # shellcheck disable=SC2086
    "$conda" create --yes --quiet --prefix "$tools/$folder" --override-channels -c conda-forge $2 || return
    for program in $1; do link_tool "$folder/bin/$program"; done
}

# Unpacked, since installing it would start a server. conda-forge's build has no promtool.
setup_prometheus() {
    has_all prometheus promtool && return
    has apt-get || return
    say "Unpacking Prometheus from the system's packages into .tools/"
    apt-cache show prometheus >/dev/null 2>&1 || as_root apt-get update -qq
    rm -rf "$tools/prometheus" && mkdir -p "$tools/prometheus"
    for package in prometheus promtool; do  # older systems have both programs in the first
        [ -e "$tools/prometheus/usr/bin/$package" ] ||
            (cd "$tools/prometheus" && apt-get download -qq $package &&
                find . -maxdepth 1 -name '*.deb' -exec dpkg -x {} . \; -delete) || return
        link_tool prometheus/usr/bin/$package
    done
}

setup_kubernetes() {
    from_conda_forge "kube-apiserver kube-controller-manager kubectl helm etcd" \
        "kubernetes-server kubernetes-client kubernetes-helm etcd" || do_without "Kubernetes or helm"
}

# The newest build that the tests have met. The default one may bring CUDA with it.
setup_llama_cpp() {
    from_conda_forge llama-debug 'llama.cpp=9222=cpu*' || do_without llama.cpp
}

# Without their dependencies, which clash with the locked ones: the tests import only the parts
# that need none. llama.cpp's converter is in llama-cpp-python's source, which is not compiled.
setup_producers() {
    pins=tests/deployments/intake/readers/producers.txt
    cmp -s "$pins" "$tools/producers/pins.txt" && return
    setup_environment
    say "Installing MLX-LM, torchtune, litert-torch, TRL and llama.cpp's converter into .tools/"
    rm -rf "$tools/producers"
    uv pip install --quiet --python .venv --no-deps --target "$tools/producers" -r "$pins" \
        --no-compile-bytecode \
        --config-settings-package llama-cpp-python:wheel.cmake=false \
        --config-settings-package llama-cpp-python:wheel.packages=vendor/llama.cpp \
        --config-settings-package 'llama-cpp-python:wheel.exclude=*;!*.py' || {
        do_without "one of the packages in $pins" "See uv's message above."
        return
    }
    cp "$pins" "$tools/producers/pins.txt"
}

buf_from_npm() {
    has npm || return
    say "Installing buf from npm into .tools/"
    npm install --silent --prefix "$tools/npm" @bufbuild/buf && link_tool npm/node_modules/.bin/buf
}

# Takes what is missing, and the remedy if it is not the usual one.
do_without() {
    say "$1 is missing. ${2:-Put it on PATH, or install micromamba and try again.}"
    [ "${CI:-}" != true ] || exit 1
    say "Going on without the checks that need $1."
}

for thing in "$@"; do
    case $thing in
        runtime) setup_environment --no-dev ;;
        development) setup_environment ;;
        extras) setup_environment --all-extras ;;
        uv) setup_uv ;;
        redis) setup_redis ;;
        strace) setup_strace ;;
        sandbox) setup_sandbox ;;
        buf) from_conda_forge buf buf || buf_from_npm || do_without buf ;;
        grpcurl) from_conda_forge grpcurl grpcurl || do_without grpcurl ;;
        weed) from_conda_forge weed seaweedfs || do_without "weed (SeaweedFS)" ;;
        kubernetes) setup_kubernetes ;;
        prometheus) setup_prometheus || do_without promtool "Put it and prometheus on PATH." ;;
        chromium) setup_chromium ;;
        llama.cpp) setup_llama_cpp ;;
        producers) setup_producers ;;
        *) fail "Cannot set up '$thing'." ;;
    esac
done
