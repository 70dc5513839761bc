# Device code is not compiled here: its text goes into the library, for NVRTC and hipRTC.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     kernels/*.cu kernels/*.cuh kernels/*.h)
list(APPEND kernel_sources core/bias.h core/boundaries.h core/fp8.h core/mask.h core/portable.h
     core/scores.h core/stage.h core/view.h)

set(entries "")
foreach(name IN LISTS kernel_sources)
  file(READ ${PROJECT_SOURCE_DIR}/src/${name} text)
  string(APPEND entries "    {\"${name}\", R\"foveal(${text})foveal\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name})
endforeach()
configure_file(sources.cpp.in sources.cpp @ONLY)

target_sources(foveal PRIVATE
  backend.cpp bias_gradient.cpp cache.cpp compiler.cpp cuda.cpp hip.cpp hopper_launch.cpp
  hopper_tilings.cpp launch.cpp planner.cpp portable_tilings.cpp quantizer.cpp schedule.cpp
  shared_library.cpp stream.cpp target.cpp variants.cpp ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
target_link_libraries(foveal PRIVATE ${CMAKE_DL_LIBS})
