# A project of someone else's, which uses the installed libraries.
cmake_minimum_required(VERSION 3.25)
project(consumer C CXX)

find_package(normd 0.1 REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE normd::kernels normd::client)
