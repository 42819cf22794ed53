#!/usr/bin/env bash
# Make FOLDER/python, a Python for 64-bit Arm that imports this checkout. On an Arm machine that is PYTHON itself.
# Elsewhere it is Debian's, run by qemu as a Cortex-A72, or as QEMU_CPU. That needs the package sources of Debian 12,
# and neither root nor binfmt_misc: the packages are only unpacked, into FOLDER.
# usage: tools/make_arm_python.sh PYTHON FOLDER
set -euo pipefail
host_python=$(realpath --no-symlinks "$1")
folder=$(realpath "$2")
cd "$(dirname "$0")/.."
mkdir -p "$folder"

if [ "$(uname -m)" = aarch64 ]; then
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$host_python" >"$folder/python"
    chmod +x "$folder/python"
    exit
fi

if ! grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release; then
    echo "This takes qemu and an Arm Python from Debian 12. Run it there, in a container if need be, or on Arm." >&2
    exit 1
fi

unpack_system() {
    local apt=$folder/apt own
    own=$(dpkg --print-architecture)
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status" # so apt takes nothing to be installed, and fetches every dependency
    private_apt() {
        apt-get -qq -o "Dir::State::lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt" \
            -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o "APT::Architectures::=$own" \
            -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1 "$@"
    }
    private_apt update
    private_apt install --yes --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$apt"/archives/*.deb; do
        dpkg --extract "$package" "$folder/root"
    done
    (cd "$apt" && private_apt download "qemu-user-static:$own")
    dpkg --fsys-tarfile "$apt"/qemu-user-static_*.deb | tar -x -C "$folder" --strip-components 3 ./usr/bin/qemu-aarch64-static
    rm -r "$apt"
}

# Both Pythons get the same Numba and NumPy, since they pass kernels and arrays to each other.
install_wheels() {
    local versions
    versions=$("$host_python" -c 'import numba, numpy; print(f"numba=={numba.__version__} numpy=={numpy.__version__}")')
    "$host_python" -m pip install --quiet --no-compile --no-warn-conflicts --target "$folder/site" \
        --python-version 3.11 --only-binary :all: \
        --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
        . pytest $versions
    rm -r "$folder"/site/oddconv
}

unpack_system &
system=$!
install_wheels
wait $system

# Bytecode is the same on any processor, and far quicker to make without qemu.
"$host_python" -m compileall -qq -j 0 -x '/(tests?|sympy|mpmath|pygments|transformers|cuda|backend)/' \
    "$folder/site" "$folder/root/usr/lib/python3.11"

# qemu would show the host's /proc/cpuinfo, which LLVM and onnxruntime read to learn what they run on.
mkdir -p "$folder/root/proc"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    printf '%s\t: %s\n' processor $cpu Features 'fp asimd evtstrm crc32 cpuid' 'CPU implementer' 0x41 \
        'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 'CPU revision' 3
    echo
done >"$folder/root/proc/cpuinfo"

cat >"$folder/python" <<END
#!/bin/sh
unset OPENBLAS_CORETYPE
export PYTHONPATH="$PWD/src:$folder/site" QEMU_CPU="\${QEMU_CPU:-cortex-a72}"
exec "$folder/qemu-aarch64-static" -L "$folder/root" "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
