cmake_minimum_required(VERSION 3.25)
project(foveal_example LANGUAGES CXX)

find_package(foveal REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE foveal::foveal)
