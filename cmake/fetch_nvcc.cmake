# Under NORMD_FETCH_NVCC, finds a CUDA compiler, or else installs NVIDIA's own wheels of one.

if(NOT (NORMD_FETCH_NVCC STREQUAL "ON" OR (NORMD_FETCH_NVCC STREQUAL "AUTO" AND EXISTS /dev/nvidiactl)))
  return()
endif()
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX} OR (DEFINED NORMD_CUDA AND NOT NORMD_CUDA))
  return()
endif()

find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CMAKE_SYSTEM_PATH NO_CACHE)
if(NOT nvcc)
  set(venv ${PROJECT_BINARY_DIR}/nvcc)
  message(NOTICE "There is no nvcc, so NVIDIA's CUDA 13 compiler is being installed from PyPI into ${venv}. "
    "Set NORMD_FETCH_NVCC=OFF to build for the CPU alone.")
  # pip hides its packages from a wheel's build through PYTHONPATH.
  set(plainly ${CMAKE_COMMAND} -E env --unset=PYTHONPATH)
  execute_process(COMMAND ${plainly} python3 -m venv ${venv} COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND ${plainly} ${venv}/bin/pip install -q "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2")
  file(GLOB toolkit ${venv}/lib/python*/site-packages/nvidia/cu13)
  # A wheel cannot hold links, and nvcc and CMake look for these two.
  file(CREATE_LINK lib ${toolkit}/lib64 SYMBOLIC)
  file(CREATE_LINK libcudart.so.13 ${toolkit}/lib/libcudart.so SYMBOLIC)
  set(nvcc ${toolkit}/bin/nvcc)
endif()
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler" FORCE)
