#!/usr/bin/env bash
# Lay out ONNX Runtime as its releases are, for C++: conda-forge's headers, and the library of a Python's own wheel.
# usage: tools/fetch_onnxruntime.sh PYTHON FOLDER
set -euo pipefail
folder=$(realpath "$2")
wheel=$("$1" -c 'import onnxruntime; print(*onnxruntime.__path__)')

micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge --no-deps \
    'onnxruntime-cpp=1.24.2=*cpu'
cp "$folder"/include/onnxruntime/core/session/*.h "$folder/include"
rm "$folder"/lib/libonnxruntime.so*
cp "$wheel"/capi/libonnxruntime.so.* "$folder/lib/libonnxruntime.so.1"
ln -s libonnxruntime.so.1 "$folder/lib/libonnxruntime.so"
