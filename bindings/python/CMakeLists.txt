find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD_SABI_COMPONENT)
  set(stable_abi STABLE_ABI)
endif()
# It links the shared library, so that Python, C and C++ in one process share one registry and pool.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${stable_abi}
  call.cc dispatcher.cc graph.cc kit.cc module.cc options.cc schema.cc tables.cc tensors.cc torch.cc)
get_target_property(nanobind_library _native LINK_LIBRARIES)
foreach(target _native ${nanobind_library})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${LATENTOPS_UNITY})
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)
endforeach()
target_link_libraries(_native PRIVATE latentops latentops_options ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
install(TARGETS _native LIBRARY DESTINATION .)
