// Storing straight from registers, for a share of a tile that is too small to repay staging.
//
// L2 is slow to take half of a 32-byte sector, so lanes trade values until each store fills whole ones.
#pragma once
#include "kernel.cuh"

// Of 16 neighbours in a line of the output, lane q of a quad brings pair q of the `low` and of the `high` eight.
// The first `count` are stored.
__device__ inline void store_sector(const Params& p, int line, int first, u32 low, u32 high, int count) {
  const int lines = kSwap ? p.cols : p.rows, width = kSwap ? p.rows : p.cols;
  const int odd = threadIdx.x % 2, offset = 8 * odd + threadIdx.x % 4 / 2 * 4;
  const u32 traded = trade_with_neighbour(odd ? low : high);
  if (line < lines && offset < count && first + offset < width)
    *reinterpret_cast<uint2*>(&p.out_elements[u64(line) * width + first + offset]) = {odd ? traded : low, odd ? high : traded};
}

// Groups that lie side by side from `origin`, as finish_group() leaves them. Swapped, one fills its sectors.
template <int kCount>
__device__ inline void store_groups(const Params& p, const u32 (&pairs)[kCount][2], Tile origin) {
  if constexpr (kSwap) {
    const int line = origin.col + threadIdx.x % 32 / 4, first = origin.row + own_row() / 16 * 16;
    store_sector(p, line, first, transpose_matrix(pairs[0][0]), transpose_matrix(pairs[0][1]), 16);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      store_sector(p, origin.row + own_row() + 8 * half, origin.col, pairs[0][half], pairs[kCount - 1][half], 8 * kCount);
  }
}
