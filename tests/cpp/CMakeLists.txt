set(PACKMUL_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build it too, as when cross-compiling")
if(PACKMUL_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${PACKMUL_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_library(test_cases OBJECT ${sources})
packmul_internal(test_cases)
target_link_libraries(test_cases PUBLIC packmul GTest::gtest_main Threads::Threads)
add_executable(packmul_tests)
target_link_libraries(packmul_tests PRIVATE test_cases)
foreach(half 0 1)
  add_test(NAME packmul_tests_${half} COMMAND packmul_tests --gtest_brief=1)
  set_tests_properties(packmul_tests_${half} PROPERTIES
                       ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()

if(NOT PACKMUL_GTEST_SOURCE)  # so not cross-compiled or sanitized
  add_executable(allocations allocations.cpp)
  packmul_internal(allocations)
  target_link_libraries(allocations PRIVATE packmul GTest::gtest_main)
  add_test(NAME allocations COMMAND allocations --gtest_brief=1)

  add_executable(write_kernels ../gpu/compilers/write_kernels.cpp)
  packmul_internal(write_kernels)
  target_link_libraries(write_kernels PRIVATE packmul)

  # The same tests on the AVX-512, VNNI and AMX kernels alone, through SIMDe. These files are linked in
  # place of the library's own, and nothing else is built twice.
  file(GLOB emulated ${PROJECT_SOURCE_DIR}/src/cpu/isa/avx512*.cpp ${PROJECT_SOURCE_DIR}/src/cpu/isa/avx_vnni.cpp
       ${PROJECT_SOURCE_DIR}/src/cpu/isa/amx.cpp)
  add_executable(emulated_tests EXCLUDE_FROM_ALL ${emulated} ${PROJECT_SOURCE_DIR}/src/cpu/dispatch.cpp)
  packmul_internal(emulated_tests)
  target_compile_definitions(emulated_tests PRIVATE PACKMUL_EMULATE_AVX512)
  target_compile_options(emulated_tests PRIVATE -O1 -Wno-psabi -Wno-error)
  target_include_directories(emulated_tests PRIVATE .)
  target_link_libraries(emulated_tests PRIVATE test_cases)
  set_target_properties(emulated_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

if(PACKMUL_FUZZER)
  add_executable(fuzz_layouts fuzz_layouts.cpp)
  target_compile_options(fuzz_layouts PRIVATE -fsanitize=fuzzer)
  # libFuzzer itself may be built on GNU's library.
  target_link_libraries(fuzz_layouts PRIVATE packmul -fsanitize=fuzzer c++ c++abi -l:libstdc++.so.6)
endif()

# Other scripts build these. Naming them here gives clang-tidy their flags.
file(GLOB others CONFIGURE_DEPENDS fuzz_*.cpp ../gpu/*/*.cpp ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
list(FILTER others EXCLUDE REGEX write_kernels)
add_library(packmul_linted OBJECT EXCLUDE_FROM_ALL ${others})
packmul_internal(packmul_linted)
target_link_libraries(packmul_linted PRIVATE packmul)

# A Python test compiles this against JAX's header. It is here for clang-tidy to find.
add_library(xla_abi OBJECT EXCLUDE_FROM_ALL xla_abi.cpp)
target_link_libraries(xla_abi PRIVATE packmul)
