# Sourced by the scripts beside it, which then run from the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
mkdir -p build
# Ninja's own choice, two more jobs than cores, only adds CPU time.
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

say() { printf '==> %s\n' "$*"; }

fail() {
  printf 'latentops: %s\n' "$*" >&2
  exit 1
}

# need PROGRAM DEBIAN-PACKAGE
need() {
  command -v "$1" > /dev/null || fail "$1 is missing. On Debian or Ubuntu: sudo apt install $2"
}

# logged LOG COMMAND...: shows only a build's steps and pip's downloads, or all if the command fails.
logged() {
  local log=$1
  shift
  "$@" 2>&1 | tee "$log" | sed -nu \
    -e 's/\.dir\/Unity\/.*//' \
    -e 's/^ *\(\[[0-9 /%]*\]\) \(Building\|Linking\).* \(.*CMakeFiles\/\)\?\([^ ]*\)$/  \1 \4/p' \
    -e 's/^ *\(Downloading .* ([0-9.]* [MG]B)\)/  \1/p' && return
  tail -n 60 "$log" >&2
  fail "that failed. All of its output is in $log"
}

# Each version of Python has its own, as the wheel is made for the one that makes it.
wheel_venv() { "${PYTHON:-python3}" -c 'import sys; print(".venv-wheel-%d.%d" % sys.version_info[:2])'; }

# Goes before a sanitized program. Older runtimes crash under newer kernels' address randomisation.
fixed_addresses=()
if setarch -R true 2> /dev/null; then fixed_addresses=(setarch -R); fi

# Where `tools/install cuda` puts NVIDIA's compiler and headers.
cuda_tools=$PWD/build/cuda-tools
cuda_toolkit=$cuda_tools/nvidia/cu13

# The tests that have CUDA cases.
cuda_gtests='*/cuda:BadIndex.*:Queue.*'
cuda_pytests=(-k cuda tests/python/test_{cuda,every_operator,sigmoid,fused_write,row_ops,latent_cache,attention}.py)
