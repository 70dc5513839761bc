target_sources(foveal PRIVATE attention.cpp checks.cpp validate.cpp visibility.cpp)
