# The CUDA back end as the host compiler builds it, over the emulator. It needs ASan.
set(NVIDIA_INCLUDES "" CACHE STRING "The folders of the toolkit's headers, and of CuTe's")

file(GLOB emulator_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cc)
add_library(latentops_cuda_runtime STATIC ${emulator_sources})
# The emulator's headers come before NVIDIA's.
target_include_directories(latentops_cuda_runtime PUBLIC ${CMAKE_CURRENT_LIST_DIR})
target_include_directories(latentops_cuda_runtime SYSTEM PUBLIC ${NVIDIA_INCLUDES})
target_compile_definitions(latentops_cuda_runtime PUBLIC LATENTOPS_EMULATED_CUDA)
# It checks the kernels' addresses itself, and is several times faster uninstrumented.
target_compile_options(latentops_cuda_runtime PRIVATE -O2 -fno-sanitize=all -fno-strict-aliasing)
target_link_libraries(latentops_cuda_runtime PRIVATE latentops_options ${CMAKE_DL_LIBS})

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
add_library(latentops_cuda OBJECT ${cuda_sources})
set(LATENTOPS_EMULATION_OF_CUDA -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
target_compile_options(latentops_cuda PRIVATE ${LATENTOPS_EMULATION_OF_CUDA})
target_link_libraries(latentops_cuda PRIVATE latentops_options latentops_cuda_runtime)
# Its files cannot be compiled as one, since most have a `Job`.
target_precompile_headers(latentops_cuda PRIVATE <algorithm> <cmath> <functional> <cuda/launch.h>)
# GCC 12 reports this one falsely in a standard header that was precompiled.
target_compile_options(latentops_cuda PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overread>)

add_executable(emulated_two_streams examples/cuda/two_streams.cc)
target_link_libraries(emulated_two_streams PRIVATE latentops_static latentops_cuda_runtime)
