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

# Packages drop Python 3.10 before they drop NumPy 1.26, so also ask what pip would do on that NumPy's last Python.
plan_on_python_3_12() {
    local plan
    create python=3.12 numpy=1.26.0
    plan=$(pip install --dry-run '.[clouds,plot,ray]' onnxscript)
    if grep -E '^Would install.* numpy-' <<<"$plan" >&2; then
        echo "On Python 3.12, installing oddconv would replace NumPy 1.26." >&2
        exit 1
    fi
    rm -r "$folder"
}

case $1 in
oldest)
    plan_on_python_3_12

    # A user who has only PyTorch, NumPy and Numba gets the newest of all else.
    create python=3.10 numpy=1.26.0 'pytorch=2.4.0=cpu_generic*' 'torchvision=0.19.0=cpu*'
    install "$(grep '^numba==' tools/oldest.txt)"
    add_oddconv
    pip check
    # The tests use the kernels that this compiles.
    ODDCONV_CACHE_DIR=$folder/kernels "$folder/bin/oddconv" demo -o "$folder/labels.ply" >/dev/null

    # Another already has the oldest of everything.
    pip uninstall --quiet --yes typer # the files of 0.12.0 belong to typer-slim, and pip would delete them last
    install --requirement tools/oldest.txt pytest pytest-xdist scipy pypcd4 shapely
    add_oddconv
    ;;
newest)
    create python=3.14 # onnxruntime has no build for 3.15
    install --editable '.[clouds,build]' pytest pytest-xdist pypcd4
    ;;
*)
    echo "usage: $0 (oldest | newest) FOLDER" >&2
    exit 2
    ;;
esac
pip check
