# Installs both libraries, the headers, and the files that find_package and pkg-config read.
include(CMakePackageConfigHelpers)

# A wheel cannot hold the symbolic links of a versioned library, so there the file has the soname.
# What -llatentops finds is then a linker script that names it.
if(SKBUILD)
  set_target_properties(latentops PROPERTIES SUFFIX .so.${PROJECT_VERSION_MAJOR})
  file(GENERATE OUTPUT script/liblatentops.so CONTENT "INPUT($<TARGET_FILE_NAME:latentops>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/script/liblatentops.so TYPE LIB)
  set(pc_rpath " -Wl,-rpath,\${libdir}")  # The loader does not search site-packages.
else()
  set_target_properties(latentops PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

# A program that links the static library needs CUDA's runtime, but not its toolkit.
if(TARGET latentops_cuda AND LATENTOPS_CUDART)
  set(runtime_dir ${CMAKE_INSTALL_LIBDIR}/latentops)
  install(FILES ${LATENTOPS_CUDART} DESTINATION ${runtime_dir})
  target_link_libraries(latentops_static INTERFACE
    "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${runtime_dir}/libcudart_static.a;${CMAKE_DL_LIBS};rt>")
  set(pc_cuda " \${libdir}/latentops/libcudart_static.a -lrt")
endif()

# Its paths are relative to itself, since a wheel is installed anywhere.
file(RELATIVE_PATH pc_includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/latentops.pc.in latentops.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/latentops.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentops)
install(TARGETS latentops latentops_static EXPORT latentops-targets)
install(DIRECTORY include/latentops TYPE INCLUDE)
install(EXPORT latentops-targets NAMESPACE latentops:: DESTINATION ${config_dir})
write_basic_package_version_file(latentops-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(has_cuda "$<TARGET_EXISTS:latentops_cuda>")
file(GENERATE OUTPUT latentops-build.cmake CONTENT "set(latentops_HAS_CUDA ${has_cuda})\n")
install(FILES cmake/latentops-config.cmake cmake/latentops-plugin.cmake cmake/find-nvcc.cmake
  cmake/simd-sources.cmake
  ${PROJECT_BINARY_DIR}/latentops-config-version.cmake ${PROJECT_BINARY_DIR}/latentops-build.cmake
  DESTINATION ${config_dir})
