#!/usr/bin/env bash
# Make the oldest or the newest environment that oddconv supports, and install oddconv into it as a user would.
# usage: tools/make_environment.sh (oldest | newest) FOLDER
set -euo pipefail
folder=$(realpath "$2")
cd "$(dirname "$0")/.."

if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba on PATH, to get other Pythons and a CPU build of PyTorch 2.4 from conda-forge." >&2
    echo "Install it as the mamba project describes. \`make test\` runs without it." >&2
    exit 1
fi

create() { micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge pip "$@"; }
pip() { "$folder/bin/python" -m pip "$@"; }
install() { pip install --quiet --no-compile "$@"; }

add_oddconv() {
    local before after replaced
    before=$(pip list --format=freeze --exclude oddconv)
    install --editable '.[torch,clouds,plot]'
    after=$(pip list --format=freeze)
    if replaced=$(grep -vxF "$after" <<<"$before"); then
        echo "Installing oddconv replaced these:" $replaced >&2
        exit 1
    fi
}

case $1 in
oldest)
    # A user who has only PyTorch, NumPy and Numba gets the newest of all else.
    create python=3.10 numpy=1.26.0 'pytorch=2.4.0=cpu_generic*' 'torchvision=0.19.0=cpu*'
    install "$(grep '^numba==' tools/oldest.txt)"
    add_oddconv
    pip check
    # The tests use the kernels that this compiles.
    ODDCONV_CACHE_DIR=$folder/kernels "$folder/bin/oddconv" demo -o "$folder/labels.ply" >/dev/null

    # Another already has the oldest of everything.
    install --requirement tools/oldest.txt pytest pytest-xdist scipy pypcd4 shapely
    add_oddconv
    ;;
newest)
    create python=3.14 # onnxruntime has no build for 3.15
    install --editable '.[clouds]' pytest pytest-xdist pypcd4
    ;;
*)
    echo "usage: $0 (oldest | newest) FOLDER" >&2
    exit 2
    ;;
esac
pip check
