cmake_minimum_required(VERSION 3.22)
project(packmul VERSION 0.1.0 LANGUAGES CXX)

option(PACKMUL_PYTHON "Build the Python extension, as pip does" OFF)
option(PACKMUL_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(PACKMUL_FUZZER "With the tests and clang: build the fuzzer of the layouts" OFF)
set(PACKMUL_WIDEST_X86 avx512 CACHE STRING "For a quicker build, stop at avx2 or portable")
option(PACKMUL_WERROR "Treat warnings as errors" OFF)

# Before 13.3, the C++ library that comes with macOS has no std::to_chars for floats.
if(CMAKE_SYSTEM_NAME STREQUAL "Darwin" AND CMAKE_OSX_DEPLOYMENT_TARGET
   AND CMAKE_OSX_DEPLOYMENT_TARGET VERSION_LESS 13.3)
  message(FATAL_ERROR "packmul needs macOS 13.3 or later, but this build is for "
          "${CMAKE_OSX_DEPLOYMENT_TARGET}. Set MACOSX_DEPLOYMENT_TARGET=14.0 in pip's environment, "
          "or give CMake -DCMAKE_OSX_DEPLOYMENT_TARGET=14.0.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# For every target that sees the headers under src/.
function(packmul_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Matching other tools bit for bit means that a product and a sum must round separately.
  # Nothing reads floating-point flags or errno, and saying so lets loops vectorize.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno
                         -Wall -Wextra -Wshadow $<$<BOOL:${PACKMUL_WERROR}>:-Werror>)
endfunction()

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
if(PACKMUL_WIDEST_X86 STREQUAL "avx2")
  list(FILTER sources EXCLUDE REGEX "isa/(avx512|amx)")
  set_source_files_properties(src/cpu/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS PACKMUL_NO_AVX512)
elseif(PACKMUL_WIDEST_X86 STREQUAL "portable")
  list(FILTER sources EXCLUDE REGEX "isa/(avx|amx)")
  set_source_files_properties(src/cpu/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS PACKMUL_NO_AVX)
elseif(NOT PACKMUL_WIDEST_X86 STREQUAL "avx512")
  message(FATAL_ERROR "PACKMUL_WIDEST_X86 must be avx512, avx2 or portable")
endif()
if(PACKMUL_FUZZER)
  file(GLOB guiding src/layout/*.cpp src/format/spec.cpp src/tensor/geometry.cpp)
  set_source_files_properties(${guiding} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()
include(cmake/embed_kernels.cmake)
packmul_embed_kernels(${PROJECT_BINARY_DIR}/embedded_kernels.cpp)
add_library(packmul STATIC ${sources} ${PROJECT_BINARY_DIR}/embedded_kernels.cpp)
# The kernels are unrolled by hand, so -O3 only makes them slower to build.
file(GLOB kernels src/cpu/isa/*.cpp)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O3")
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
endif()
add_library(packmul::packmul ALIAS packmul)
packmul_internal(packmul)
include(GNUInstallDirs)
target_include_directories(packmul PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(packmul PUBLIC cxx_std_20)
target_link_libraries(packmul PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(packmul PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
if(PACKMUL_PYTHON)
  add_subdirectory(bindings)
endif()
if(PACKMUL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
