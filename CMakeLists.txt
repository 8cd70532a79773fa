cmake_minimum_required(VERSION 3.21)
project(latentops VERSION 0.1.0 LANGUAGES C CXX)

option(LATENTOPS_TESTS "Build the C++ tests" OFF)
option(LATENTOPS_PYTHON "Build the Python module" OFF)
option(LATENTOPS_WERROR "Treat warnings as errors" OFF)
option(LATENTOPS_UNITY "Compile each group of sources as one file, which is several times as fast" ON)
option(LATENTOPS_EMULATE_AVX512 "For tests: run the AVX-512 and AMX kernels, slowly, on AVX2" OFF)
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
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

# For all of the project's own code. Multiplies and adds are fused only where the source says so,
# which keeps a result's bits the same in a loop's body and in its tail.
add_library(latentops_options INTERFACE)
target_include_directories(latentops_options INTERFACE include src)
target_compile_options(latentops_options INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow $<$<BOOL:${LATENTOPS_WERROR}>:-Werror>)
# GCC takes a source that is compiled in a group for a header, where an anonymous namespace is amiss.
target_compile_options(latentops_options INTERFACE
  $<$<AND:$<BOOL:${LATENTOPS_UNITY}>,$<COMPILE_LANG_AND_ID:CXX,GNU>>:-Wno-subobject-linkage>)
target_compile_definitions(latentops_options INTERFACE
  $<$<BOOL:${LATENTOPS_EMULATE_AVX512}>:LATENTOPS_EMULATE_AVX512>)

include(cmake/objects.cmake)

include(cmake/cuda.cmake)
if(TARGET latentops_cuda)
  target_compile_definitions(latentops_options INTERFACE LATENTOPS_HAS_CUDA)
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
