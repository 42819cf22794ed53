#!/usr/bin/env bash
# Install the wheel, and then the committed repository, as a user would: no extras, and run from another folder.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python3}")")
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m build --wheel --outdir wheel "$repository" >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv env
for source in wheel/oddconv-*-py3-none-any.whl "git+file://$repository"; do
    env/bin/pip install --quiet "$source"
    if env/bin/python -c 'import torch' 2>/dev/null; then
        echo "the core install must not bring PyTorch" >&2
        exit 1
    fi
    env/bin/oddconv demo -o labels.ply
    test -s labels.ply
    test -s labels.png
    rm labels.*
    model=$(env/bin/python -c 'from oddconv.cli.demo.ground import MODEL; print(MODEL)')
    if ! env/bin/python -c 'import ziglang' 2>/dev/null; then
        refusal=$(env/bin/oddconv build "$model" -o built 2>&1 || true)
        grep -qF "pip install 'oddconv[build]'" <<<"$refusal"
        env/bin/pip install --quiet --no-compile "${source}[build]"
    fi
    env/bin/oddconv build "$model" -o built # which needs the package's C files
    test -s built/liboddconv.so
    env/bin/pip uninstall --quiet --yes oddconv
done
