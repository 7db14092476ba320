// Copies a tensor from one layout to another, bit for bit.

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/kernel_list.h"
#include "kernels/cuda/repack/args.h"

namespace normd::internal {
namespace {

template <typename Bits, int kCount>
struct alignas(sizeof(Bits) * kCount) Vector {
  Bits element[kCount];
};

// One thread's way through a tile, kCount elements at a time. It is the same for every tile.
template <typename Bits, int kCount>
class SideWalk {
 public:
  static constexpr int kSteps = RepackElementsPerThread(sizeof(Bits)) / kCount;

  // Where each line starts, in bytes. A thread's steps lie side by side, to be read together.
  struct alignas(16) Table {
    uint32_t global[kRepackTablePlaces];
    uint32_t shared[kRepackTablePlaces];
  };

  // The table is ready after the next barrier.
  NORMD_DEVICE SideWalk(const RepackSide& side, Table& table) : table_(table) {
    int line = static_cast<int>(threadIdx.x);
    own_ = Locate(side, side.threads_per_line.Peel(line));
    lines_left_ = line < side.lines_per_step ? side.lines - line : 0;
    lines_per_step_ = side.lines_per_step;
    first_ = line * kSteps;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < side.lines_per_step * kSteps;
         i += kRepackThreads) {
      const Place place = Locate(
          side, (i / kSteps + i % kSteps * side.lines_per_step) * side.threads_per_line.value);
      table.global[i] = place.global;
      table.shared[i] = place.shared;
    }
  }

  // Calls visit(step, bytes into the tile in global memory, the same in shared memory).
  template <typename Visit>
  NORMD_DEVICE void ForEachStep(Visit visit) const {
#pragma unroll
    for (int group = 0; group < kSteps; group += 4) {
      if (group * lines_per_step_ >= lines_left_) return;
      using Four = Vector<uint32_t, 4>;
      const Four global = *reinterpret_cast<const Four*>(table_.global + first_ + group);
      const Four shared = *reinterpret_cast<const Four*>(table_.shared + first_ + group);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if ((group + k) * lines_per_step_ < lines_left_)
          visit(group + k, own_.global + global.element[k], own_.shared + shared.element[k]);
      }
    }
  }

 private:
  struct Place {
    uint32_t global;
    uint32_t shared;
  };

  NORMD_DEVICE static Place Locate(const RepackSide& side, int index) {
    Place place{};
#pragma unroll 1
    for (int i = 0; i < side.rank; ++i) {
      const auto bytes = static_cast<uint32_t>(side.axes[i].extent.Peel(index) * sizeof(Bits));
      place = {place.global + bytes * side.axes[i].stride,
               place.shared + bytes * side.axes[i].shared_stride};
    }
    return place;
  }

  const Table& table_;
  Place own_;
  int first_;
  int lines_left_;
  int lines_per_step_;
};

// Where a tile starts in the source or in the destination.
NORMD_DEVICE int64_t TileStart(const RepackShape& shape, int number,
                               int64_t RepackShape::GridAxis::* stride) {
  int64_t start = 0;
#pragma unroll 1
  for (int i = 0; i < shape.grid_rank; ++i) {
    const RepackShape::GridAxis& axis = shape.grid[i];
    start +=
        min(int64_t{axis.tiles.Peel(number)} * axis.tile_extent, axis.last_start) * axis.*stride;
  }
  return start;
}

template <typename Bits, int kRead, int kWritten>
__global__ void __launch_bounds__(kRepackThreads, kRepackResidentBlocks)
    Repack(const __grid_constant__ RepackArgs args) {
  using Reader = SideWalk<Bits, kRead>;
  using Writer = SideWalk<Bits, kWritten>;
  __shared__ Bits tile[RepackSharedElements(sizeof(Bits))];
  __shared__ typename Reader::Table reading;
  __shared__ typename Writer::Table writing;
  const RepackShape& shape = args.shape;
  const auto in_tile = [](uint32_t bytes) {
    return reinterpret_cast<Bits*>(reinterpret_cast<char*>(tile) + bytes);
  };
  const Reader reader(shape.reading, reading);
  Vector<Bits, kRead> loaded[Reader::kSteps];
  const auto load = [&](int number) {
    const auto* from = static_cast<const char*>(args.from) +
                       TileStart(shape, number, &RepackShape::GridAxis::from_stride) * sizeof(Bits);
    reader.ForEachStep([&](int step, uint32_t global, uint32_t /*shared*/) {
      loaded[step] = *reinterpret_cast<const Vector<Bits, kRead>*>(from + global);
    });
  };
  __syncthreads();
  if (!args.runs_beside) AwaitPredecessor();
  AdmitSuccessor();
  load(static_cast<int>(blockIdx.x));
  const Writer writer(shape.writing, writing);

#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.x); number < shape.tiles;) {
    reader.ForEachStep([&](int step, uint32_t /*global*/, uint32_t shared) {
#pragma unroll
      for (int j = 0; j < kRead; ++j)
        in_tile(shared)[j * shape.reading.vector_shared_stride] = loaded[step].element[j];
    });
    __syncthreads();
    auto* to = static_cast<char*>(args.to) +
               TileStart(shape, number, &RepackShape::GridAxis::to_stride) * sizeof(Bits);
    number += static_cast<int>(gridDim.x);
    if (number < shape.tiles) load(number);
    writer.ForEachStep([&](int /*step*/, uint32_t global, uint32_t shared) {
      Vector<Bits, kWritten> gathered;
#pragma unroll
      for (int j = 0; j < kWritten; ++j)
        gathered.element[j] = in_tile(shared)[j * shape.writing.vector_shared_stride];
      *reinterpret_cast<Vector<Bits, kWritten>*>(to + global) = gathered;
    });
    __syncthreads();
  }
  // The next kernel waits only for this one, which therefore must not end first.
  if (args.runs_beside) AwaitPredecessor();
}

template <typename Bits>
const void* Pick(bool reads_vectors, bool writes_vectors) {
  constexpr int kVector = kRepackVector;
  if (reads_vectors)
    return EntryPoint(writes_vectors ? Repack<Bits, kVector, kVector> : Repack<Bits, kVector, 1>);
  return EntryPoint(writes_vectors ? Repack<Bits, 1, kVector> : Repack<Bits, 1, 1>);
}

}  // namespace

const void* RepackKernel(int element_bytes, bool reads_vectors, bool writes_vectors) {
  if (element_bytes == 1) return Pick<uint8_t>(reads_vectors, writes_vectors);
  if (element_bytes == 2) return Pick<uint16_t>(reads_vectors, writes_vectors);
  if (element_bytes == 4) return Pick<uint32_t>(reads_vectors, writes_vectors);
  // Only parameters and statistics can be float64, and they are small.
  return EntryPoint(Repack<uint64_t, 1, 1>);
}

}  // namespace normd::internal
