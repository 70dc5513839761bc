# The library, its headers, and what find_package(foveal) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
install(TARGETS foveal EXPORT foveal-targets)
install(DIRECTORY include/foveal DESTINATION include)
install(EXPORT foveal-targets NAMESPACE foveal:: DESTINATION ${package_folder})
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/foveal-config.cmake ${PROJECT_BINARY_DIR}/foveal-config-version.cmake
        DESTINATION ${package_folder})
