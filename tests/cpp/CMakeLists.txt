include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

# They link the static library, which also shows that a static link keeps every operator.
file(GLOB test_sources CONFIGURE_DEPENDS *.cc)
add_executable(latentops_tests ${test_sources})
target_link_libraries(latentops_tests PRIVATE latentops_static latentops_options GTest::gtest_main)
target_compile_options(latentops_tests PRIVATE -O1)
add_test(NAME latentops_tests COMMAND latentops_tests --gtest_brief=1)
