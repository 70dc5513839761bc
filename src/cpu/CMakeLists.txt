find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(foveal PRIVATE OpenMP::OpenMP_CXX)
target_sources(foveal PRIVATE backend.cpp backward.cpp forward.cpp fp8.cpp indexer.cpp plan.cpp
                              threads.cpp mask/selection.cpp mask/user_mask.cpp)

# Compiles simd/ once more, into the namespace foveal::cpu::<name>, with the flags that follow.
function(foveal_add_instruction_set name)
  set(target foveal_cpu_${name})
  add_library(${target} OBJECT simd/steps.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE FOVEAL_ISA=${name})
  # Register tiles need -O3's unrolling in every build type. Without traps, selects vectorise.
  target_compile_options(
    ${target} PRIVATE -Wall -Wextra -O3 -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_sources(foveal PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

foveal_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  foveal_add_instruction_set(avx2 -mavx2 -mfma)
  foveal_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  set_source_files_properties(
    backend.cpp TARGET_DIRECTORY foveal PROPERTIES COMPILE_DEFINITIONS FOVEAL_X86_BUILDS)
endif()
