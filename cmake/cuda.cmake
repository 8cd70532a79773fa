# Decides whether to build the CUDA back end. If so, it defines the object library latentops_cuda,
# and latentops_cuda_runtime for whatever calls the runtime.
set(LATENTOPS_CUDA "" CACHE STRING
  "ON, OFF, or EMULATED for tests. If empty: the environment's, or else ON given nvcc and a driver")
set(cuda "${LATENTOPS_CUDA}")
if(cuda STREQUAL "")
  set(cuda "$ENV{LATENTOPS_CUDA}")
endif()
string(TOUPPER "${cuda}" cuda)
if(NOT cuda MATCHES "^(|ON|OFF|1|0|TRUE|FALSE|YES|NO|EMULATED)$")
  message(FATAL_ERROR "LATENTOPS_CUDA: expected ON or OFF, got \"${cuda}\"")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/find-nvcc.cmake)

# Whether a driver is there, which the loader knows best, and can run what this nvcc makes. Machine
# code needs a driver of nvcc's major version. Chips after sm_90 get PTX, which the driver compiles,
# and for that it may not be older than nvcc at all.
function(can_use nvcc result)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe)
  try_run(unused driver_probe_built ${probe} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/newest-nvcc.c
    LINK_LIBRARIES ${CMAKE_DL_LIBS} RUN_OUTPUT_VARIABLE newest)
  if(NOT newest MATCHES "^[0-9]+$")
    return()
  endif()
  file(WRITE ${probe}.cu "#include <ranges>
    static_assert(1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__ <= ${newest},
                  \"the driver is older than nvcc\");\n")
  execute_process(COMMAND ${nvcc} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -c ${probe}.cu -o ${probe}.o
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(status EQUAL 0)
    set(${result} ON PARENT_SCOPE)
  else()
    message(WARNING "latentops: ${nvcc} cannot be used here: ${complaint}")
  endif()
endfunction()

if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER $ENV{CUDAHOSTCXX})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
if(cuda STREQUAL "" AND NOT CMAKE_CROSSCOMPILING)
  latentops_find_nvcc(usable_nvcc)
  if(usable_nvcc)
    can_use(${usable_nvcc} cuda)
  endif()
endif()
if(NOT cuda)
  message(STATUS "latentops: building without CUDA")
  return()
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/*.cu)
if(cuda STREQUAL "EMULATED")
  include(tests/cuda/emulator/emulator.cmake)
  return()
endif()

latentops_find_nvcc(usable_nvcc)
if(NOT usable_nvcc)
  message(FATAL_ERROR "LATENTOPS_CUDA is ON, but nvcc 12 or later was not found. Put it on the "
                      "PATH, or name it in the variable CUDACXX.")
endif()
message(STATUS "latentops: building with CUDA, using ${usable_nvcc}")
set(CMAKE_CUDA_COMPILER ${usable_nvcc})
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # the last with PTX, for later chips
endif()
enable_language(CUDA)
find_library(LATENTOPS_CUDART libcudart_static.a REQUIRED
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)

add_library(latentops_cuda OBJECT ${cuda_sources})
set_target_properties(latentops_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_include_directories(latentops_cuda PRIVATE include src)
# As on the host, a multiply and an add are fused only where the source says so.
target_compile_options(latentops_cuda PRIVATE -std=c++20 --extended-lambda -fmad=false -Xptxas=-warn-spills
  $<$<BOOL:${LATENTOPS_WERROR}>:--Werror=all-warnings>)

# The runtime is linked statically, so that the library loads without a driver.
add_library(latentops_cuda_runtime INTERFACE)
target_include_directories(latentops_cuda_runtime SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(latentops_cuda_runtime INTERFACE ${LATENTOPS_CUDART} ${CMAKE_DL_LIBS} rt)
