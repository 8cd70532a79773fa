# GoogleTest's sources come first: they can be built with a sanitizer, or for another CPU.
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF CACHE BOOL "")
find_path(googletest_sources googletest/src/gtest-all.cc NO_CMAKE_FIND_ROOT_PATH NO_DEFAULT_PATH
  PATHS /usr/src/googletest ${CMAKE_CURRENT_LIST_DIR}/../build/googletest/usr/src/googletest)
if(googletest_sources)
  add_subdirectory(${googletest_sources} googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O0)  # in a third of the time
else()
  include(FetchContent)
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    message(STATUS "GoogleTest is not installed, so it will be downloaded")
    FetchContent_Declare(googletest
      GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0 GIT_SHALLOW ON)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()
