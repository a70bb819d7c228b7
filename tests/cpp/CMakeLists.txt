find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(packmul_tests ${sources})
packmul_internal(packmul_tests)
target_link_libraries(packmul_tests PRIVATE packmul GTest::gtest_main Threads::Threads)
add_test(NAME packmul_tests COMMAND packmul_tests --gtest_brief=1)
