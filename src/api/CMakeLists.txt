target_sources(foveal PRIVATE attention.cpp checks.cpp indexer.cpp validate.cpp visibility.cpp)
