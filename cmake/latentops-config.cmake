# Gives the targets latentops::latentops (shared) and latentops::latentops_static, the function
# latentops_add_plugin, and the variable latentops_HAS_CUDA.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/latentops-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/latentops-build.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/latentops-plugin.cmake)

# Only where C++ is enabled: CMake refuses a C++ feature in a project that has only C.
if(CMAKE_CXX_COMPILER_LOADED)
  set_property(TARGET latentops::latentops latentops::latentops_static
    APPEND PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()
