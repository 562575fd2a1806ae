// A warpgroup's way out for a finished tile: registers -> staging buffer -> TMA store.
//
// The tile leaves in chunks of 64 rows by up to 64 columns. Rounded, it takes half the registers, so it
// can be held while the accumulators start on the next tile.
#pragma once
#include "fusion.cuh"

class Epilogue {
  static constexpr int kChunksPerBand = (kCols + 63) / 64;
  static constexpr int kChunks = kBands * kChunksPerBand;

  const Params& p;
  const int consumer;
  const bool leader = threadIdx.x % kWarpgroup == 0;
  u32 held[kBands][kCols / 4];
  Tile origin;
  int next_chunk = kChunks;
  int buffer = 0;

 public:
  __device__ Epilogue(const Params& p, int consumer) : p(p), consumer(consumer) {
    if (leader && kCols >= 64) tma_prefetch_map(p.out);
    if (leader && kCols % 64) tma_prefetch_map(p.out_tail);
  }

  // The tile held before must have been flushed.
  __device__ void hold(const Accumulators& acc, Tile at) {
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group)
#pragma unroll
      for (int band = 0; band < kBands; ++band)  // Innermost, since the bands share a column's scale and bias.
        finish_group(p, &held[band][2 * group], &acc[band][4 * group], {at.row + 64 * band, at.col + 8 * group});
    origin = at;
    next_chunk = 0;
  }

  // Registers can only be indexed by constants, hence a comparison for each chunk.
  __device__ void store_one_chunk() {
    if (next_chunk == kChunks) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      if (chunk == next_chunk) store(chunk);
    ++next_chunk;
  }

  __device__ void flush() {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      if (chunk >= next_chunk) store(chunk);
    next_chunk = kChunks;
  }

  // The staging buffers must outlive TMA's reads of them.
  __device__ void close() {
    if (leader) tma_wait_for_reads<0>();
  }

 private:
  __device__ __forceinline__ void store(int chunk) {
    const int band = chunk / kChunksPerBand, first_col = chunk % kChunksPerBand * 64;
    const int groups = min(64, kCols - first_col) / 8;
    const Shared staging = shared_memory() + kStagingOffset + (consumer * kStagingBuffers + buffer) * kStagingBytes;
    buffer = (buffer + 1) % kStagingBuffers;

    if (leader) tma_wait_for_reads<kStagingBuffers - 1>();
    barrier_sync(kEpilogueBarrier + consumer, kWarpgroup);
#pragma unroll
    for (int group = 0; group < groups; group += 2) {
      const u32* values = &held[band][first_col / 4 + 2 * group];
      const Shared row = staging + row_offset(group, groups);
      if (group + 1 < groups)
        store_matrices<kSwap>(row, values[0], values[1], values[2], values[3]);
      else
        store_matrices<kSwap>(row, values[0], values[1]);
    }
    fence_async_proxy();
    barrier_sync(kEpilogueBarrier + consumer, kWarpgroup);

    const int row = origin.row + 64 * band, col = origin.col + first_col;
    if (leader) tma_store(groups == 8 ? p.out : p.out_tail, kSwap ? row : col, kSwap ? col : row, staging);
  }

  // Where this lane's 16 bytes go, of the four 8x8 matrices that start at column group `first_group`.
  // Lines of 128 bytes are swizzled, or a matrix's 8 rows would all fall in the same banks.
  __device__ static int row_offset(int first_group, int groups) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const int row_group = 2 * warp + lane / 8 % 2, col_group = first_group + lane / 16, line = lane % 8;
    if (kSwap) return (8 * col_group + line) * 128 + (row_group ^ line) * 16;
    if (groups == 8) return (8 * row_group + line) * 128 + (col_group ^ line) * 16;
    return ((8 * row_group + line) * groups + col_group) * 16;
  }
};
