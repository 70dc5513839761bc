find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(
    googletest
    GIT_REPOSITORY https://github.com/google/googletest.git
    GIT_TAG v1.15.2
    GIT_SHALLOW ON
    SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(
  foveal_tests
  array.cpp
  harness.cpp
  reference.cpp
  test_api.cpp
  test_boundaries.cpp
  test_cpu.cpp
  test_dense_work.cpp
  test_estimate.cpp
  test_indexer.cpp
  test_mask.cpp
  test_parallel.cpp
  test_released.cpp
  test_selection.cpp
  test_stored_ds.cpp
  test_user_mask.cpp)
target_include_directories(foveal_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
# The library keeps its own optimisation; these files take longer to optimise than to run.
target_compile_options(foveal_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers -O1)
target_link_libraries(foveal_tests PRIVATE foveal GTest::gtest_main)
add_test(NAME foveal_tests COMMAND foveal_tests)

foreach(isa avx2 avx512)
  if(TARGET foveal_cpu_${isa})
    add_test(
      NAME ${isa}_code_stays_private
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
              -DOBJECT=$<TARGET_OBJECTS:foveal_cpu_${isa}> -P
              ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endif()
endforeach()
