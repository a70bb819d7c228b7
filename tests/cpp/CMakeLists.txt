set(PACKMUL_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build it too, as when cross-compiling")
if(PACKMUL_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${PACKMUL_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(packmul_tests ${sources})
packmul_internal(packmul_tests)
target_link_libraries(packmul_tests PRIVATE packmul GTest::gtest_main Threads::Threads)
add_test(NAME packmul_tests COMMAND packmul_tests --gtest_brief=1)

if(NOT PACKMUL_GTEST_SOURCE AND NOT PACKMUL_EMULATE_AVX512)  # so not emulated or sanitized
  add_executable(allocations allocations.cpp)
  packmul_internal(allocations)
  target_link_libraries(allocations PRIVATE packmul GTest::gtest_main)
  add_test(NAME allocations COMMAND allocations --gtest_brief=1)
endif()

if(PACKMUL_FUZZER)
  add_executable(fuzz_layouts fuzz_layouts.cpp)
  target_compile_options(fuzz_layouts PRIVATE -fsanitize=fuzzer)
  # libFuzzer itself may be built on GNU's library.
  target_link_libraries(fuzz_layouts PRIVATE packmul -fsanitize=fuzzer c++ c++abi -l:libstdc++.so.6)
endif()

# Other scripts build these. Naming them here gives clang-tidy their flags.
file(GLOB others CONFIGURE_DEPENDS fuzz_*.cpp ../gpu/*/*.cpp ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
add_library(packmul_linted OBJECT EXCLUDE_FROM_ALL ${others})
packmul_internal(packmul_linted)
target_link_libraries(packmul_linted PRIVATE packmul)
