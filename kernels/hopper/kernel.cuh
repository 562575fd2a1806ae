// What all the pipelines share: the arguments, the launch shape and the map of shared memory.
#pragma once

// Divides a number below 2^31 in two instructions. A real division takes some 200 cycles.
struct Divisor {
  u32 value, multiplier, shift;

  __device__ u32 quotient(u32 n) const { return u64(n) * multiplier >> shift; }
};

// The order in which patches are handed out: see scheduler.cuh.
struct Raster {
  u32 patches, along;
  u32 whole_strips;  // The one after them, if any, is narrower.
  Divisor per_strip, last_width;
};

// Filled in by launch.py. What the first load needs shares one line of the constant cache.
struct Params {
  int rows, cols;  // Of the whole problem.
  int k_steps;     // Stages that K fills.
  Raster raster;
  const char* weights;  // In place of x, once preshuffled.
  Output* out_elements;
  const float *x_scale, *y_scale;  // One for each row, and for each column.
  const Output *x_bias, *y_bias, *residual;
  TensorMap x, y;
  TensorMap out, out_tail;  // Boxes of 64 columns, and of the kCols % 64 that remain.
};

constexpr bool kFused = kScaled || kBias || kRowBias || kResidual;

constexpr int kWarpgroup = 128;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

// Negative in the producer's warpgroup.
__device__ inline int consumer_index() { return warp_index() / 4 - 1; }

// A cluster is kSplitK teams. A team's CTAs work on neighbouring tiles, and share their loads.
constexpr int kTeam = kClusterRows * kClusterCols;
constexpr int kCluster = kTeam * kSplitK;

// Shared memory: the stages, then the epilogue's staging buffers, then the barriers.
constexpr int kSliceBytes = (kRows + kCols) * 128;
constexpr int kStagingBytes = (kCols < 64 ? kCols : 64) * 128;
constexpr int kStagingOffset = kStages * kStageBytes;
constexpr int kBarrierOffset = kStagingOffset + kConsumers * kStagingBuffers * kStagingBytes;
static_assert(kBarrierOffset + (2 * kStages + 1) * 8 <= kSharedBytes, "geometry.py counts otherwise");

__device__ inline Shared full_barrier(int stage) { return shared_memory() + kBarrierOffset + 8 * stage; }
__device__ inline Shared empty_barrier(int stage) { return full_barrier(kStages + stage); }
__device__ inline Shared partials_barrier() { return full_barrier(2 * kStages); }

// Named barriers. Each consumer adds its index to the last two.
constexpr int kOpeningBarrier = 0;
constexpr int kEpilogueBarrier = 1;
constexpr int kTurnBarrier = kEpilogueBarrier + kConsumers;

// This CTA's place in its cluster.
struct Place {
  int rank = blockIdx.x % kCluster;
  int row = rank % kClusterRows;
  int col = rank / kClusterRows % kClusterCols;
  int split = rank / kTeam;
};

struct Tile {
  int row, col;  // Of its first element.
};

// Of each group of 8 columns in a band, a thread holds two neighbours, then the two that lie 8 rows below.
using Accumulators = Sum[kBands][kCols / 2];
__device__ inline int own_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int own_col() { return threadIdx.x % 4 * 2; }

// The producer needs few registers. What it gives up lets the consumers hold larger tiles.
__device__ inline void become_producer() {
  if constexpr (kProducerRegisters > 0) shrink_registers<kProducerRegisters>();
}

__device__ inline void become_consumer() {
  if constexpr (kConsumerRegisters > 0) grow_registers<kConsumerRegisters>();
}

#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, 1) CLUSTER void
