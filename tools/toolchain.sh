# Sourced after common.sh. Compilers from conda-forge, which build against glibc 2.28.

need_micromamba() {
  command -v micromamba > /dev/null ||
    fail "micromamba is missing. It installs compilers from conda-forge; see docs/development.md"
}

# install_from_conda NAME PACKAGE...: into build/toolchains/NAME, unless it is there.
install_from_conda() {
  local prefix=$PWD/build/toolchains/$1
  [[ -f $prefix/.installed ]] && return
  need_micromamba
  say "Installing ${*:2}"
  rm -rf "$prefix"
  logged "build/toolchain-$1.log" micromamba create --yes --prefix "$prefix" \
    --override-channels --channel conda-forge "${@:2}"
  touch "$prefix/.installed"
}

# use_toolchain NAME installs it into build/toolchains, and exports CC, CXX and their flags. NAME is
# gcc-VERSION or clang-VERSION, and may end in -aarch64 or -x86_64 to cross-compile. It also sets
# `toolchain_bin`, the prefix of its binutils, and `on_target`, which goes before a program to run
# it with that glibc.
use_toolchain() {
  local family version arch
  IFS=- read -r family version arch <<< "$1"
  [[ $family =~ ^(gcc|clang)$ && $version =~ ^[0-9]+$ && $arch =~ ^(aarch64|x86_64|)$ ]] ||
    fail "expected a compiler such as gcc-16, clang-20 or gcc-15-aarch64, got \"$1\""
  arch=${arch:-$(uname -m)}
  local prefix=$PWD/build/toolchains/$1 platform=linux-${arch/x86_64/64} triple=$arch-conda-linux-gnu
  local packages=("sysroot_$platform=2.28")
  if [[ $family == gcc ]]; then
    packages+=("gxx_impl_$platform=$version")
    export CC=$prefix/bin/$triple-gcc CXX=$prefix/bin/$triple-g++ CFLAGS= CXXFLAGS=
  else
    # Clang takes its C++ library from a GCC, which must not be much newer than itself.
    packages+=("clangxx=$version" "gxx_impl_$platform=$((version < 19 ? 12 : 14))")
    local flags="--target=$triple --sysroot=$prefix/$triple/sysroot"
    export CC=$prefix/bin/clang CXX=$prefix/bin/clang++ CFLAGS=$flags CXXFLAGS=$flags
  fi
  install_from_conda "$1" "${packages[@]}"
  if [[ $family == clang ]] && ((version < 16)); then # It does not find conda's C++ headers.
    local headers=("$prefix/lib/gcc/$triple"/*/include/c++)
    CXXFLAGS+=" -isystem ${headers[0]} -isystem ${headers[0]}/$triple"
  fi
  # Debian's Python.h includes a header that only this folder has.
  [[ $arch != "$(uname -m)" ]] || CXXFLAGS+=" -idirafter /usr/include"
  toolchain_bin=$prefix/bin/$triple-
  local glibc=$prefix/$triple/sysroot/lib64 gcc_libraries=("$prefix/lib/gcc/$triple"/*/)
  on_target=("$glibc"/ld-2.28.so --library-path "$glibc:${gcc_libraries[0]}:$prefix/lib")
  [[ $arch == "$(uname -m)" ]] || on_target=("qemu-$arch" "${on_target[@]}")
}
