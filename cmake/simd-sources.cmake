# What the library's build and a plug-in's share about vector sources.
include(CheckCXXSymbolExists)

# Sets `result` to this architecture's instruction sets, as latentops/simd/target.h names them.
function(latentops_isas result)
  check_cxx_symbol_exists(__x86_64__ "" LATENTOPS_FOR_X86_64)
  check_cxx_symbol_exists(__aarch64__ "" LATENTOPS_FOR_AARCH64)
  set(isas PORTABLE)
  if(LATENTOPS_FOR_X86_64)
    list(APPEND isas AVX2 AVX512 AVX512_BF16)
  elseif(LATENTOPS_FOR_AARCH64)
    list(APPEND isas NEON NEON_BF16)
  endif()
  set(${result} ${isas} PARENT_SCOPE)
endfunction()

# Sets `result` to the definition that tells C++ which of them are built.
function(latentops_built_isas result)
  string(TOLOWER "${ARGN}" names)
  list(TRANSFORM names PREPEND "latentops::Isa::")
  list(JOIN names "," names)
  set(${result} LATENTOPS_BUILT_ISAS=${names} PARENT_SCOPE)
endfunction()

# latentops_add_simd_sources(<target> <instruction sets, or CUDA> <source>...) adds a small file that
# includes the source, for each. Being the target's own, these get all of its options and libraries.
function(latentops_add_simd_sources target isas)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source STEM stem)
    string(SHA1 digest "${source}")
    string(SUBSTRING ${digest} 0 8 digest)
    foreach(isa IN LISTS isas)
      set(file ${CMAKE_CURRENT_BINARY_DIR}/${target}-${digest}/${stem}-${isa})
      if(isa STREQUAL "CUDA")
        string(APPEND file .cu)
        set(options "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;-fmad=false>")
      else()
        string(APPEND file .cc)
        # A build with no type would not optimise at all. GCC 12 and 13 warn about the undefined
        # values inside their own AVX-512 intrinsics.
        set(options -fno-fast-math -ffp-contract=off -fno-math-errno $<$<CONFIG:>:-O2>
          "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
      endif()
      file(CONFIGURE OUTPUT ${file} @ONLY CONTENT
        "#define LATENTOPS_ISA_@isa@\n#include \"@source@\"  // NOLINT\n")
      # The library's own tests emulate some targets, with further options.
      list(APPEND options ${LATENTOPS_EMULATION_OF_${isa}})
      if(LATENTOPS_EMULATION_OF_${isa})
        set_source_files_properties(${file} PROPERTIES LANGUAGE CXX)
      endif()
      target_sources(${target} PRIVATE ${file})
      set_source_files_properties(${file} PROPERTIES
        COMPILE_OPTIONS "${options}" SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
    endforeach()
  endforeach()
endfunction()
