target_sources(foveal PRIVATE balance.cpp batch.cpp placement.cpp runs.cpp spans.cpp traffic.cpp)
