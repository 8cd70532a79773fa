# The native half of `make bench`, built against the installed library.
cmake_minimum_required(VERSION 3.21)
project(latentops_benchmarks LANGUAGES CXX)

find_package(latentops REQUIRED)
add_library(native MODULE native.cc ceilings.cc)
target_link_libraries(native PRIVATE latentops::latentops)
# The floor may use all that this machine has. The library is the ordinary build.
target_compile_options(native PRIVATE -O3 -march=native -Wall -Wextra)
