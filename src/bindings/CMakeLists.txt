find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN foveal NB_SUPPRESS_WARNINGS module.cpp attention.cpp kernels.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE foveal::foveal)

install(TARGETS _core LIBRARY DESTINATION foveal)
