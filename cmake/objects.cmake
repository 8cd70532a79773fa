# Compiles the CPU's sources, and lists the results in `objects`.
#
# Most of the time to compile one file goes into the standard headers and their templates. So the
# sources form a few groups, and each group is compiled as one file. An anonymous namespace then
# reaches into the files that follow; `make lint` checks that none of them uses it by accident.

# add_objects(<name> <optimisation in a release build> <source>...) makes latentops_<name>.
macro(add_objects name level)
  add_library(latentops_${name} OBJECT ${ARGN})
  set_target_properties(latentops_${name} PROPERTIES UNITY_BUILD ${LATENTOPS_UNITY})
  target_compile_options(latentops_${name} PRIVATE $<$<CONFIG:Release>:${level}>)
  # GCC then collects no garbage, which saves a twentieth of its time. It stays under 1 GB.
  target_compile_options(latentops_${name} PRIVATE
    $<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:--param=ggc-min-heapsize=1048576>)
  target_link_libraries(latentops_${name} PRIVATE latentops_options)
  list(APPEND objects $<TARGET_OBJECTS:latentops_${name}>)
endmacro()

# add_group(<name> <optimisation> <regular expression>) takes the files that match out of `sources`.
macro(add_group name level pattern)
  set(matching ${sources})
  list(FILTER matching INCLUDE REGEX "${pattern}")
  list(REMOVE_ITEM sources ${matching})
  add_objects(${name} ${level} ${matching})
  target_compile_definitions(latentops_${name} PRIVATE LATENTOPS_VERSION="${PROJECT_VERSION}")
endmacro()

include(${CMAKE_CURRENT_LIST_DIR}/simd-sources.cmake)
latentops_isas(isas)
# An extension takes most of its kernels from the set that it extends, and so goes with it.
list(FILTER isas EXCLUDE REGEX "^(${LATENTOPS_SKIP_ISAS})(_BF16)?$")
latentops_built_isas(built_isas ${isas})
target_compile_definitions(latentops_options INTERFACE ${built_isas})

# ASan's checks as calls: inline, they take the unrolled loops twice as long to compile.
set(asan_as_calls
  $<$<AND:$<CONFIG:Sanitized>,$<CXX_COMPILER_ID:GNU>>:--param=asan-instrumentation-with-call-threshold=0>)

# A source named *.simd.cc is compiled once for each instruction set; see latentops/simd/target.h.
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.simd.cc)
foreach(isa IN LISTS isas)
  # The kernels are unrolled by hand. -O3 only makes them larger.
  add_objects(${isa} -O2 ${vector_sources})
  target_compile_definitions(latentops_${isa} PRIVATE LATENTOPS_ISA_${isa})
  target_compile_options(latentops_${isa} PRIVATE ${asan_as_calls})
  # On Arm, GCC would hoist the micro-kernels' loads until their sums spill.
  target_compile_options(latentops_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  # GCC 12 and 13 warn about the undefined values inside their own AVX-512 intrinsics.
  target_compile_options(latentops_${isa} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  if(LATENTOPS_EMULATE_AVX512 AND isa MATCHES AVX512)
    set(LATENTOPS_EMULATION_OF_${isa} -include ${PROJECT_SOURCE_DIR}/tests/cpp/emulated_avx512.h
      -mavx2 -mfma -mf16c -O1 -Wno-psabi -Wno-ignored-attributes)
    target_compile_options(latentops_${isa} PRIVATE ${LATENTOPS_EMULATION_OF_${isa}})
  endif()
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cc bindings/c/*.cc)
list(REMOVE_ITEM sources ${vector_sources})
# What each call passes through: the shared checks, and the loops around the vector kernels.
add_group(hot -O3
  "/cpu/|cpu.cc$|/(arguments|best_keys|call|checks|index_copies|layout|operator|overlap|packed).cc$")
# What runs once, or not for speed: graph passes, reports, loaders and the reference kernels. Of
# src/graph, only run.cc runs at each call, and it is left to the last group.
list(REMOVE_ITEM sources src/graph/run.cc)
add_group(cold -O1
  "^src/(graph|profile|plugins)/|/(cpus|declarations|files|pattern|reference|report|tuning_file).cc$")
# Everything else: mostly each operator's schema and checks.
list(APPEND sources src/graph/run.cc)
add_group(operators -O2 ".")
