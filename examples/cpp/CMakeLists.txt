cmake_minimum_required(VERSION 3.21)
project(latentops_cpp_example LANGUAGES CXX)

find_package(latentops REQUIRED)

add_executable(write_cache write_cache.cc)
target_link_libraries(write_cache PRIVATE latentops::latentops)

add_executable(write_cache_static write_cache.cc)
target_link_libraries(write_cache_static PRIVATE latentops::latentops_static)

add_executable(graph graph.cc)
target_link_libraries(graph PRIVATE latentops::latentops)
