include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

function(add_tests name pattern)
  file(GLOB sources CONFIGURE_DEPENDS ${pattern} ${ARGN})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE latentops_options GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${LATENTOPS_UNITY} UNITY_BUILD_BATCH_SIZE 14)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

# They link the static library, which also shows that a static link keeps every operator.
if(TARGET latentops_cuda)
  add_tests(latentops_tests *.cc ../cuda/*.cc)
  target_link_libraries(latentops_tests PRIVATE latentops_cuda_runtime)
else()
  add_tests(latentops_tests *.cc)
endif()
# The first must be optimised as the kernels are, and the second is slow otherwise.
set_source_files_properties(amx_test.cc amx_model.cc PROPERTIES COMPILE_OPTIONS -O2)
target_include_directories(latentops_tests PRIVATE .)
target_link_libraries(latentops_tests PRIVATE latentops_static)

if(TARGET emulated_two_streams)
  add_tests(emulator_tests ../cuda/emulator/tests/*.cc)
  target_compile_options(emulator_tests PRIVATE -fno-strict-aliasing)
  target_link_libraries(emulator_tests PRIVATE latentops_cuda_runtime)
endif()
