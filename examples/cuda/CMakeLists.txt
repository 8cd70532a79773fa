cmake_minimum_required(VERSION 3.21)
project(latentops_cuda_example LANGUAGES CXX)

find_package(latentops REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(two_streams two_streams.cc)
target_link_libraries(two_streams PRIVATE latentops::latentops CUDA::cudart_static)
