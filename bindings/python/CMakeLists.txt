find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# It links the shared library, so that Python, C and C++ in one process share one registry and pool.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  call.cc graph.cc kit.cc module.cc options.cc schema.cc tensors.cc torch.cc)
target_link_libraries(_native PRIVATE latentops latentops_options ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
install(TARGETS _native LIBRARY DESTINATION .)
