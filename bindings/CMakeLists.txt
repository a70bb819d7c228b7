find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS arrays.cpp calibration.cpp decoder.cpp exchange.cpp
                    gpu.cpp gpu_probes.cpp model.cpp module.cpp xla/call.cpp
                    xla/handlers.cpp xla/operations.cpp)
packmul_internal(_core)
target_link_libraries(_core PRIVATE packmul)
install(TARGETS _core LIBRARY DESTINATION packmul COMPONENT python)
