// Copies a tensor from one layout to another, bit for bit.

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/pick.h"
#include "kernels/cuda/repack/args.h"

namespace normd::internal {
namespace {

constexpr int kVolume = kRepackThreads * kRepackElementsPerThread;

// The gaps keep both a row and a column of the tile spread over the banks.
NORMD_HOST_DEVICE constexpr int Padded(int index) { return index + (index >> 5) + (index >> 8); }

template <typename Bits, int kCount>
struct alignas(sizeof(Bits) * kCount) Vector {
  Bits element[kCount];
};

struct Place {
  uint32_t offset = 0;
  uint32_t shared = 0;
};

// Where the index-th element of a tile lies, in the order of `axes`.
NORMD_DEVICE Place Locate(const RepackShape::TileAxis* axes, int rank, int index) {
  Place place;
#pragma unroll 1
  for (int i = 0; i < rank; ++i) {
    const int position = axes[i].extent.Peel(index);
    place = {place.offset + position * axes[i].stride,
             place.shared + position * axes[i].shared_stride};
  }
  return place;
}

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
__global__ void __launch_bounds__(kRepackThreads,
                                  sizeof(Bits) == 8 ? 1
                                                    : RepackResidentBlocks(kRead > 1, kWritten > 1))
    Repack(const __grid_constant__ RepackArgs args) {
  constexpr int kReads = kRepackElementsPerThread / kRead;
  constexpr int kWrites = kRepackElementsPerThread / kWritten;
  using Word = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  __shared__ Word tile[Padded(kVolume)];
  const RepackShape& shape = args.shape;
  // A thread has the same places in every tile. Those past the tile's volume repeat its last.
  const auto index = [&](int k, int count) {
    return (k * kRepackThreads + static_cast<int>(threadIdx.x)) * count;
  };
  uint32_t reads[kReads], writes[kWrites];
  uint32_t shared_pairs[kWrites / 2] = {};
#pragma unroll
  for (int k = 0; k < kReads; ++k)
    reads[k] =
        Locate(shape.reading, shape.tile_rank, min(index(k, kRead), shape.volume - kRead)).offset;
  Vector<Bits, kRead> loaded[kReads];
  const auto load = [&](int number) {
    const Bits* from = static_cast<const Bits*>(args.from) +
                       TileStart(shape, number, &RepackShape::GridAxis::from_stride);
#pragma unroll
    for (int k = 0; k < kReads; ++k) {
      Forget(reads[k]);
      loaded[k] = *reinterpret_cast<const Vector<Bits, kRead>*>(from + reads[k]);
    }
  };
  AwaitPredecessor();
  AdmitSuccessor();
  load(static_cast<int>(blockIdx.x));
#pragma unroll
  for (int k = 0; k < kWrites; ++k) {
    const Place place =
        Locate(shape.writing, shape.tile_rank, min(index(k, kWritten), shape.volume - kWritten));
    writes[k] = place.offset;
    shared_pairs[k / 2] |= place.shared << (k % 2 * 16);
  }

#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.x); number < shape.tiles;) {
#pragma unroll
    for (int k = 0; k < kReads; ++k) {
#pragma unroll
      for (int j = 0; j < kRead; ++j)
        tile[Padded(index(0, kRead)) + Padded(k * kRepackThreads * kRead) + j] =
            loaded[k].element[j];
    }
    __syncthreads();
    Bits* to =
        static_cast<Bits*>(args.to) + TileStart(shape, number, &RepackShape::GridAxis::to_stride);
    number += static_cast<int>(gridDim.x);
    if (number < shape.tiles) load(number);
#pragma unroll
    for (int k = 0; k < kWrites; ++k) {
      if (index(k, kWritten) >= shape.volume) break;
      Forget(writes[k]);
      Forget(shared_pairs[k / 2]);
      const auto first = static_cast<int>(shared_pairs[k / 2] >> (k % 2 * 16) & 0xffff);
      Vector<Bits, kWritten> gathered;
#pragma unroll
      for (int j = 0; j < kWritten; ++j)
        gathered.element[j] =
            static_cast<Bits>(tile[Padded(first + j * shape.writing[0].shared_stride)]);
      *reinterpret_cast<Vector<Bits, kWritten>*>(to + writes[k]) = gathered;
    }
    __syncthreads();
  }
}

template <typename Bits>
const void* Pick(bool reads_vectors, bool writes_vectors) {
  return PickBool(reads_vectors, [&]<typename R>(R) {
    return PickBool(writes_vectors, []<typename W>(W) {
      return EntryPoint(
          Repack<Bits, (R::value ? kRepackVector : 1), (W::value ? kRepackVector : 1)>);
    });
  });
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
