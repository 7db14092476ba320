cmake_minimum_required(VERSION 3.25)
set(version_file ${CMAKE_CURRENT_SOURCE_DIR}/client/python/src/normd/_version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})
file(STRINGS ${version_file} version REGEX ^__version__)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(normd VERSION ${version} LANGUAGES C CXX
  DESCRIPTION "Batch, group, instance, layer and RMS normalization for CUDA and the CPU")

include(CheckLanguage)
include(GNUInstallDirs)
set(NORMD_FETCH_NVCC OFF CACHE STRING
  "Without nvcc, install one from PyPI into the build folder: OFF, ON, or AUTO if there is a GPU")
include(cmake/fetch_nvcc.cmake)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(has_nvcc ON)
else()
  set(has_nvcc OFF)
endif()

option(NORMD_CUDA "Build the CUDA back end" ${has_nvcc})
option(NORMD_SERVICE "Build the server and clients, which need gRPC" ON)
option(NORMD_TESTS "Build tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(NORMD_TCMALLOC "Link the programs with tcmalloc, if it is installed" ON)
option(NORMD_FUZZ "Build the fuzzers; see ./run fuzz" OFF)
option(NORMD_PROFILABLE "Keep line numbers in the GPU code, which more than doubles its size" ON)
option(NORMD_FEW_KERNELS "Build the tuned GPU kernels for bfloat16 alone, for development" OFF)
option(NORMD_WERROR "Treat the C++ compiler's warnings as errors" OFF)
set(NORMD_CUDA_ARCHS "" CACHE STRING
  "CUDA architectures; 'release' is Turing to Blackwell. Default: this machine's GPU, else 9.0")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(NORMD_CCACHE ccache)
if(NORMD_CCACHE AND PROJECT_IS_TOP_LEVEL)
  # With paths relative to the sources, one checkout's results serve another.
  set(ccache ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${NORMD_CCACHE})
  foreach(language CXX CUDA)
    if(NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER ${ccache})
    endif()
  endforeach()
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  # GCC 12 raises these falsely inside Abseil's and its own containers.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${NORMD_WERROR}>>:-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>"
  "$<$<COMPILE_LANGUAGE:CUDA>:$<IF:$<BOOL:${NORMD_PROFILABLE}>,-lineinfo,-Xfatbin=-compress-all>>")

if(NORMD_CUDA)
  if(NORMD_CUDA_ARCHS STREQUAL "release")
    # Code also runs on later minor versions, such as 8.0 on 8.9. Other GPUs compile the PTX of 9.0.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 100-real 120-real)
  elseif(NORMD_CUDA_ARCHS)
    set(CMAKE_CUDA_ARCHITECTURES ${NORMD_CUDA_ARCHS})
  elseif(EXISTS /dev/nvidiactl)
    set(CMAKE_CUDA_ARCHITECTURES native)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # CMake learned this flag in 3.25.2; Debian 12 has 3.25.1.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  include(cmake/find_cuda.cmake)
else()
  message(STATUS "Building for the CPU only")
endif()

find_package(absl REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(kernels)
if(NORMD_SERVICE)
  # Debian's protobuf has no CMake package of its own; current releases need theirs.
  find_package(Protobuf CONFIG QUIET)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf MODULE REQUIRED)
  endif()
  find_package(gRPC CONFIG REQUIRED)
  find_package(CLI11 REQUIRED)
  find_package(nlohmann_json REQUIRED)
  # A call's memory is freed by another thread than took it, which glibc's malloc does under a lock.
  add_library(normd_allocator INTERFACE)
  find_library(NORMD_TCMALLOC_LIBRARY tcmalloc_minimal)
  if(NORMD_TCMALLOC AND NORMD_TCMALLOC_LIBRARY)
    target_link_libraries(normd_allocator INTERFACE ${NORMD_TCMALLOC_LIBRARY})
  endif()
  add_subdirectory(proto)
  add_subdirectory(wire)
  add_subdirectory(server)
  add_subdirectory(client)
endif()
include(cmake/install.cmake)
if(NORMD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
