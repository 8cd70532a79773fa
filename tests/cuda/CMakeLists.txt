# The CUDA emulator and its tests, always under ASan and UBSan. tools/test-cuda builds this.
cmake_minimum_required(VERSION 3.21)
project(latentops_cuda_tests LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(root ${PROJECT_SOURCE_DIR}/../..)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
include(${root}/cmake/googletest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cc emulator/*.cc)
file(GLOB kernels CONFIGURE_DEPENDS *.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_executable(cuda_tests ${sources} ${kernels})
# The emulator's cuda_runtime.h comes before NVIDIA's.
target_include_directories(cuda_tests PRIVATE emulator ${root}/src)
target_include_directories(cuda_tests SYSTEM PRIVATE ${NVIDIA_INCLUDES})
target_compile_options(cuda_tests PRIVATE ${sanitize} -O1 -g1 -fno-strict-aliasing
  -Wall -Wextra -Wshadow $<$<BOOL:$ENV{LATENTOPS_WERROR}>:-Werror>)
target_link_options(cuda_tests PRIVATE ${sanitize})
target_link_libraries(cuda_tests PRIVATE GTest::gtest_main)
