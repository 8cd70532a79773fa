# Precompiles the headers that most sources read, for the builds that only run tests. The release
# build goes without, so it still finds a missing #include.
function(precompile target)
  if(LATENTOPS_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <array> <cmath> <functional> <map> <memory> <mutex> <string> <vector> ${ARGN})
    # GCC 12 reports this one falsely in a standard header that was precompiled.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overread>)
  endif()
endfunction()
