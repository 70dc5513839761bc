target_sources(foveal PRIVATE balance.cpp batch.cpp placement.cpp runs.cpp traffic.cpp)
