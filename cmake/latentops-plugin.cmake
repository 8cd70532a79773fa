# latentops_add_plugin(<target> <source>... [SIMD <source>...]) builds lib<target>.so, which links
# nothing of ours. The sources after SIMD are compiled once for each instruction set, and for CUDA.
#
# CUDA code is built, and LATENTOPS_HAS_CUDA is defined, if latentops has CUDA and nvcc is
# found. LATENTOPS_CUDA=ON or OFF, in CMake or in the environment, overrides that.
include(${CMAKE_CURRENT_LIST_DIR}/find-nvcc.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/simd-sources.cmake)

# A macro, since a language must be enabled outside any function.
macro(latentops_add_plugin target)
  cmake_parse_arguments(_latentops "" "" SIMD ${ARGN})
  set(_latentops_sources ${_latentops_UNPARSED_ARGUMENTS})
  set(_latentops_cuda "${LATENTOPS_CUDA}")
  if(_latentops_cuda STREQUAL "")
    set(_latentops_cuda "$ENV{LATENTOPS_CUDA}")
  endif()
  latentops_find_nvcc(_latentops_nvcc)
  if(_latentops_cuda STREQUAL "" AND latentops_HAS_CUDA AND _latentops_nvcc)
    set(_latentops_cuda ON)
  endif()

  if(NOT _latentops_cuda OR NOT (_latentops_SIMD OR _latentops_sources MATCHES "\\.cu(;|$)"))
    message(STATUS "${target}: building without CUDA")
    set(_latentops_cuda OFF)
    list(FILTER _latentops_sources EXCLUDE REGEX "\\.cu$")
  elseif(NOT _latentops_nvcc)
    message(FATAL_ERROR "LATENTOPS_CUDA is ON, but nvcc 12 or later was not found")
  else()
    message(STATUS "${target}: building with CUDA, using ${_latentops_nvcc}")
    set(CMAKE_CUDA_COMPILER ${_latentops_nvcc})
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
    enable_language(CUDA)
  endif()

  add_library(${target} MODULE ${_latentops_sources})
  target_include_directories(${target} PRIVATE
    $<TARGET_PROPERTY:latentops::latentops,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  if(_latentops_SIMD)
    latentops_isas(_latentops_isas)
    list(REMOVE_ITEM _latentops_isas NEON_BF16)  # The public loops use none of its instructions.
    latentops_built_isas(_latentops_built ${_latentops_isas})
    target_compile_definitions(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${_latentops_built}>)
    latentops_add_simd_sources(${target} "${_latentops_isas}" ${_latentops_SIMD})
  endif()
  if(_latentops_cuda)
    latentops_add_simd_sources(${target} CUDA ${_latentops_SIMD})
    target_compile_definitions(${target} PRIVATE LATENTOPS_HAS_CUDA)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
    # nvcc from a Python package keeps its runtime where it does not look.
    target_link_directories(${target} PRIVATE ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
  endif()
endmacro()
