find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(
  _core NB_DOMAIN foveal NB_SUPPRESS_WARNINGS
  module.cpp attention.cpp kernels.cpp parallel.cpp tensors.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE foveal::foveal)

# The handlers serve the jaxlib whose headers they saw, and later ones. pyproject.toml asks for the
# oldest supported release; a build without isolation takes whichever is installed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; s = u.find_spec('jaxlib'); print(s.submodule_search_locations[0] if s else '')"
  OUTPUT_VARIABLE jaxlib_folder OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
if(jaxlib_folder)
  target_sources(_core PRIVATE xla.cpp)
  target_include_directories(_core SYSTEM PRIVATE "${jaxlib_folder}/include")
  target_compile_definitions(_core PRIVATE FOVEAL_XLA)
else()
  message(WARNING "jaxlib is not installed, so this build will lack foveal.jax")
endif()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION foveal)
endif()
