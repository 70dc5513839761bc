# Device code is not compiled here: its text goes into the library, for NVRTC and hipRTC.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     *.cu *.cuh params.h plan/*.h common/*.h ../core/*.h)

set(entries "")
foreach(name IN LISTS kernel_sources)
  file(READ ${PROJECT_SOURCE_DIR}/src/${name} text)
  string(APPEND entries "    {\"${name}\", R\"foveal(${text})foveal\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name})
endforeach()
configure_file(jit/sources.cpp.in sources.cpp @ONLY)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
target_sources(foveal PRIVATE ${host_sources} ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
target_link_libraries(foveal PRIVATE ${CMAKE_DL_LIBS})
