cmake_minimum_required(VERSION 3.22)
project(wrap_mlx LANGUAGES CXX)

find_package(packmul REQUIRED)
add_executable(wrap_mlx wrap_mlx.cpp)
target_link_libraries(wrap_mlx PRIVATE packmul::packmul)
