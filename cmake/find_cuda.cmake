# CMake 3.25.1, as in Debian 12, fails on a toolkit without nvToolsExt, such as 13, if the
# project asks for CMake 3.25. So it is told of an older one for a moment.
set(normd_minimum ${CMAKE_MINIMUM_REQUIRED_VERSION})
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit 12.5 REQUIRED)
set(CMAKE_MINIMUM_REQUIRED_VERSION ${normd_minimum})
unset(normd_minimum)
