# MindSpore loads this by its path. It needs none of MindSpore's headers or libraries.
add_library(latentops_mindspore MODULE aot.cc)
target_link_libraries(latentops_mindspore PRIVATE latentops latentops_options)
# MindSpore finds a function by its C name, and expects a std::vector from it.
target_compile_options(latentops_mindspore PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-return-type-c-linkage>)
set_target_properties(latentops_mindspore PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS latentops_mindspore LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
