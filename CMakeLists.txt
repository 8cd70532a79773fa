cmake_minimum_required(VERSION 3.21)
project(latentops VERSION 0.1.0 LANGUAGES C CXX)

option(LATENTOPS_TESTS "Build the C++ tests" OFF)
option(LATENTOPS_PYTHON "Build the Python module" OFF)
option(LATENTOPS_WERROR "Treat warnings as errors" OFF)
option(LATENTOPS_PRECOMPILE "For tests: build sooner, with precompiled headers" OFF)
option(LATENTOPS_EMULATE_AVX512 "For tests: run the AVX-512 kernels, slowly, on AVX2" OFF)
set(LATENTOPS_PLUGINS "" CACHE STRING "Folders of plug-ins' sources, to compile into the library")
set(LATENTOPS_SKIP_ISAS "" CACHE STRING "Vector instruction sets to leave out, as in AVX512.*")

if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "latentops needs GCC 11 or Clang 14, or later. ${CMAKE_CXX_COMPILER} is "
                      "version ${CMAKE_CXX_COMPILER_VERSION}. Name another in the variable CXX.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include(GNUInstallDirs)
include(cmake/precompile.cmake)
find_package(Threads REQUIRED)

# For all of the project's own code. Multiplies and adds are fused only where the source says so,
# which keeps a result's bits the same in a loop's body and in its tail.
add_library(latentops_options INTERFACE)
target_include_directories(latentops_options INTERFACE include src)
target_compile_options(latentops_options INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow $<$<BOOL:${LATENTOPS_WERROR}>:-Werror>)
target_compile_definitions(latentops_options INTERFACE
  $<$<BOOL:${LATENTOPS_EMULATE_AVX512}>:LATENTOPS_EMULATE_AVX512>)

# A source named *.simd.cc is compiled once for each instruction set; see src/cpu/simd/target.h.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc bindings/c/*.cc)
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS src/*.simd.cc)
list(REMOVE_ITEM sources ${vector_sources})

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" LATENTOPS_FOR_X86_64)
check_symbol_exists(__aarch64__ "" LATENTOPS_FOR_AARCH64)
set(isas PORTABLE)
if(LATENTOPS_FOR_X86_64)
  list(APPEND isas AVX2 AVX512 AVX512_BF16)
elseif(LATENTOPS_FOR_AARCH64)
  list(APPEND isas NEON NEON_BF16)
endif()
list(FILTER isas EXCLUDE REGEX "^(${LATENTOPS_SKIP_ISAS})$")
string(TOLOWER "${isas}" built_isas)
list(TRANSFORM built_isas PREPEND "latentops::cpu::Isa::")
list(JOIN built_isas "," built_isas)

foreach(isa IN LISTS isas)
  add_library(latentops_${isa} OBJECT ${vector_sources})
  target_compile_definitions(latentops_${isa} PRIVATE LATENTOPS_ISA_${isa})
  # The kernels are unrolled by hand. -O3 only makes them larger.
  target_compile_options(latentops_${isa} PRIVATE $<$<CONFIG:Release>:-O2>)
  # ASan's checks as calls: inline, they take the unrolled loops twice as long to compile.
  target_compile_options(latentops_${isa} PRIVATE
    $<$<AND:$<CONFIG:Sanitized>,$<CXX_COMPILER_ID:GNU>>:--param=asan-instrumentation-with-call-threshold=0>)
  # On Arm, GCC would hoist the micro-kernels' loads until their sums spill.
  target_compile_options(latentops_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  # GCC 12 and 13 warn about the undefined values inside their own AVX-512 intrinsics.
  target_compile_options(latentops_${isa} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_link_libraries(latentops_${isa} PRIVATE latentops_options)
  if(LATENTOPS_EMULATE_AVX512 AND isa MATCHES AVX512)
    target_compile_options(latentops_${isa} PRIVATE
      -include ${PROJECT_SOURCE_DIR}/tests/cpp/emulated_avx512.h
      -mavx2 -mfma -mf16c -O1 -Wno-psabi -Wno-ignored-attributes)
  endif()
  list(APPEND objects $<TARGET_OBJECTS:latentops_${isa}>)
endforeach()
add_library(latentops_common OBJECT ${sources})
target_compile_definitions(latentops_common PRIVATE
  LATENTOPS_VERSION="${PROJECT_VERSION}" LATENTOPS_BUILT_ISAS=${built_isas})
target_link_libraries(latentops_common PRIVATE latentops_options)
precompile(latentops_common <latentops/check.h> <latentops/registry.h> <latentops/schema.h>)
list(APPEND objects $<TARGET_OBJECTS:latentops_common>)

include(cmake/cuda.cmake)
if(TARGET latentops_cuda)
  target_compile_definitions(latentops_common PRIVATE LATENTOPS_HAS_CUDA)
  list(APPEND objects $<TARGET_OBJECTS:latentops_cuda>)
endif()

include(cmake/built-in-plugins.cmake)

add_library(latentops SHARED ${objects})
add_library(latentops_static STATIC ${objects})
foreach(library latentops latentops_static)
  add_library(latentops::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME latentops LINKER_LANGUAGE CXX)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE
    $<BUILD_INTERFACE:$<TARGET_NAME_IF_EXISTS:latentops_cuda_runtime>> Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_features(${library} INTERFACE $<BUILD_INTERFACE:cxx_std_20>)
endforeach()
# The pool's threads run the library's code for as long as the process lives.
target_link_options(latentops PRIVATE LINKER:-z,nodelete)
target_link_options(latentops_static INTERFACE LINKER:-z,nodelete)
# A C program's link does not bring the C++ runtime by itself.
target_link_libraries(latentops_static INTERFACE "$<$<LINK_LANGUAGE:C>:stdc++;m>")
include(cmake/install.cmake)

if(LATENTOPS_PYTHON)
  add_subdirectory(bindings/python)
  add_subdirectory(bindings/mindspore)
endif()
if(LATENTOPS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
