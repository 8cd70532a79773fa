# MindSpore loads this by its path. It needs none of MindSpore's headers or libraries.
add_library(latentops_mindspore MODULE aot.cc host.cc)
target_link_libraries(latentops_mindspore PRIVATE latentops latentops_options)
set_target_properties(latentops_mindspore PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS latentops_mindspore LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
