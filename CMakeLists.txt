cmake_minimum_required(VERSION 3.22)
project(packmul VERSION 0.1.0 LANGUAGES CXX)

option(PACKMUL_PYTHON "Build the Python extension, as pip does" OFF)
option(PACKMUL_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(PACKMUL_EMULATE_AVX512 "For testing: run only the AVX-512 kernels, through SIMDe" OFF)
option(PACKMUL_WERROR "Treat warnings as errors" OFF)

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
if(PACKMUL_EMULATE_AVX512)
  list(FILTER sources EXCLUDE REGEX "isa/(avx2|portable)")
  add_compile_definitions(PACKMUL_EMULATE_AVX512)
  add_compile_options(-Wno-psabi)
  include_directories(tests/cpp)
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
target_include_directories(packmul PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(packmul PUBLIC cxx_std_20)
target_link_libraries(packmul PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(packmul PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

if(PACKMUL_PYTHON)
  add_subdirectory(bindings)
endif()
if(PACKMUL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
