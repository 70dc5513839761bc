cmake_minimum_required(VERSION 3.25)
project(foveal VERSION 0.1.0 LANGUAGES CXX)

option(FOVEAL_PYTHON "Build the Python extension" OFF)
option(FOVEAL_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(foveal STATIC)
add_library(foveal::foveal ALIAS foveal)
target_include_directories(
  foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_compile_features(foveal PUBLIC cxx_std_20)
target_compile_options(foveal PRIVATE -Wall -Wextra)

add_subdirectory(src/api)
add_subdirectory(src/cpu)
add_subdirectory(src/gpu)
add_subdirectory(src/parallel)

if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
if(FOVEAL_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(FOVEAL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
