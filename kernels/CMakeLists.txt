add_library(normd_kernels
  cpu/copy.cc cpu/cpu.cc cpu/dense_run.cc cpu/layer_run.cc cpu/spans.cc
  cpu/thread_pool.cc cpu/walks.cc cpu/wide_run.cc
  general/program.cc op/names.cc op/operands.cc
  cuda/plan/columns_tilings.cc cuda/plan/cost.cc cuda/plan/repack_tiling.cc cuda/plan/rows_tilings.cc
  cuda/plan/schedule.cc cuda/plan/sequence.cc cuda/plan/slab_tilings.cc cuda/plan/task.cc
  cuda/plan/tile_tilings.cc cuda/plan/tiling.cc
  problem/binder.cc problem/checks.cc problem/collapse.cc problem/layouts.cc problem/problem.cc
  problem/repacking.cc problem/shards.cc problem/tensor_spec.cc)
add_library(normd::kernels ALIAS normd_kernels)
target_include_directories(normd_kernels
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_features(normd_kernels PUBLIC cxx_std_20)
target_link_libraries(normd_kernels
  PUBLIC absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE absl::function_ref Threads::Threads)

# Only the source may fuse a multiply and an add. Left to the compilers, two
# copies of one loop could round differently, and break the same-bits promise.
target_compile_options(normd_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Werror=switch;-fopenmp-simd>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
set_source_files_properties(cpu/copy.cc cpu/spans.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(NORMD_CUDA)
  target_sources(normd_kernels PRIVATE
    cuda/bind.cc cuda/launch.cc cuda/plan.cc
    cuda/columns/backward.cu cuda/columns/enqueue.cc cuda/columns/forward.cu
    cuda/general/general.cu
    cuda/repack/repack.cu
    cuda/rows/backward.cu cuda/rows/column_sum.cu cuda/rows/direct_forward.cu
    cuda/rows/enqueue.cc cuda/rows/forward.cu
    cuda/slab/enqueue.cc cuda/slab/forward.cu
    cuda/sum/parameter_sum.cu
    cuda/tile/backward.cu cuda/tile/enqueue.cc cuda/tile/forward.cu cuda/tile/frozen.cu)
  target_link_libraries(normd_kernels PUBLIC CUDA::cudart_static)
  target_compile_definitions(normd_kernels PUBLIC NORMD_CUDA_ENABLED)
  if(NORMD_FEW_KERNELS)
    target_compile_definitions(normd_kernels PRIVATE NORMD_FEW_KERNELS)
  endif()
  if(NORMD_TESTS)
    add_executable(kernels_example example.cc)
    target_link_libraries(kernels_example PRIVATE normd::kernels)
  endif()
endif()

add_subdirectory(c)
