// What all the pipelines share: the parameter block, the launch shape and the layout of shared memory.
#pragma once

// Divides a number below 2^31 in two instructions. A real division takes some 200 cycles.
struct FastDivisor {
  u32 value, multiplier, shift;

  __device__ u32 quotient(u32 n) const { return u64(n) * multiplier >> shift; }
};

// The order in which cluster tiles are handed out: see scheduler.cuh.
struct Raster {
  u32 cluster_tiles;  // In all the GEMMs of a batch.
  u32 along;          // The length of a strip, in cluster tiles.
  u32 whole_strips;   // Strips of the full width. A last, narrower one may follow.
  FastDivisor per_strip, last_width, per_matrix;
};

// Filled in by launch.py. The fields that the first load needs come first, to share lines of the constant cache.
struct GemmParams {
  int rows, cols;  // Of the whole of C, or of its transpose with kSwap.
  int k_steps;     // Main-loop iterations over all of K, one stage each.
  Raster raster;
  int experts;
  int streams_b;        // Whether L2 should give up B's lines first, since nothing reads them again soon.
  const int* offsets;   // Where each expert's rows end.
  int k_blocks;         // Scales along K, with kBlockScaled.
  const char* weights;  // With kPacked, the reshuffled B, which takes the place of x.
  u32 slabs_per_strip, row_factor_bytes;
  Output* out_elements;
  const float *x_scale, *y_scale;  // One for each row and for each column, or for each block.
  const Output *x_bias, *y_bias, *residual;
  TensorMap x, y;
  TensorMap out, out_tail;  // Boxes of 64 columns, and of the kOutCols % 64 that remain.

  __device__ int m() const { return kSwap ? cols : rows; }
  __device__ int n() const { return kSwap ? rows : cols; }  // C's columns. With kGated, B has twice as many rows.
};

constexpr bool kFp32Output = sizeof(Output) == 4;
constexpr bool kPacked = kWeights != Weights::kUnpacked;
constexpr bool kRowFactors = kPacked && kWeights != Weights::kInt4;  // In x_scale: see reshuffle.cuh.
constexpr bool kFused = kScaled || kRowFactors || kBias || kRowBias || kResidual || kActivated || kAccumulate;

// With kGated, B's tile has 8 rows of the gate and 8 of the up projection in turn. In wgmma's accumulator layout
// that brings both factors of an element of C to the same thread. C's tile is then half as large along N.
constexpr int kGateParts = kGated ? 2 : 1;
constexpr int kHalves = kSwap ? 2 / kGateParts : 2;  // A thread's rows of C in an MMA tile, 8 apart.
constexpr int kMmaRows = 32 * kHalves;               // C's rows in an MMA tile.
constexpr int kOutRows = kRows / 64 * kMmaRows, kOutCols = kSwap ? kCols : kCols / kGateParts;
constexpr int kSumsPerGroup = 4 * kCols / kOutCols;  // A thread's accumulators behind 8 columns of C's tile.
constexpr int kTileM = kSwap ? kOutCols : kOutRows, kTileN = kSwap ? kOutRows : kOutCols;

constexpr int kWarpgroup = 128;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

// Which consumer warpgroup this thread is in. Negative in the producer's warpgroup.
__device__ inline int consumer_index() { return warp_index() / 4 - 1; }

// A cluster is kSplitK multicast groups. A group's CTAs work on neighbouring tiles, and share their loads.
constexpr int kMulticastGroup = kClusterRows * kClusterCols;
constexpr int kCluster = kMulticastGroup * kSplitK;

// The producer's warpgroup: one warp issues the TMA loads, one schedules a grouped problem, and two load block scales.
constexpr int kSchedulerWarp = 1, kFirstScaleWarp = 2, kScaleWarps = kBlockScaled ? 2 : 0;

// Shared memory: the stages, the epilogue's staging buffers, the block scales, the queue of tiles, the barriers.
constexpr int kXLines = kPacked ? 0 : kRows;  // Packed weights follow a stage's slices instead.
constexpr int kSliceBytes = (kXLines + kCols) * 128;
constexpr int kStagingBytes = (kOutCols < 64 ? kOutCols : 64) * kMmaRows * 2;
constexpr int kScaleBurst = 8, kScaleSlots = kStages * kSlices + kScaleBurst;
constexpr int kQueueLength = 8, kQueueSlots = kGrouped ? kQueueLength : 0;
constexpr int kStagingOffset = kStages * kStageBytes;
constexpr int kScaleOffset = kStagingOffset + kConsumers * kStagingBuffers * kStagingBytes;
constexpr int kQueueOffset = kScaleOffset + kScaleSlots * kScaleSlotBytes;
constexpr int kBarrierOffset = kQueueOffset + kQueueSlots * 16;
static_assert(kBarrierOffset + (2 * kStages + 1 + 2 * kQueueSlots) * 8 <= kSharedBytes,
              "rules.py allots too little shared memory");

__device__ inline SmemAddr full_barrier(int stage) { return smem_base() + kBarrierOffset + 8 * stage; }
__device__ inline SmemAddr empty_barrier(int stage) { return full_barrier(kStages + stage); }
__device__ inline SmemAddr partials_barrier() { return full_barrier(2 * kStages); }
__device__ inline SmemAddr queue_full_barrier(int slot) { return full_barrier(2 * kStages + 1 + slot); }
__device__ inline SmemAddr queue_empty_barrier(int slot) { return queue_full_barrier(kQueueSlots + slot); }

// Named barriers. Each consumer adds its index to the last two.
constexpr int kInitBarrier = 0;
constexpr int kEpilogueBarrier = 1;
constexpr int kOrderBarrier = kEpilogueBarrier + kConsumers;

// This CTA's coordinates in its cluster.
struct ClusterCoord {
  int rank = blockIdx.x % kCluster;
  int row = rank % kClusterRows;
  int col = rank / kClusterRows % kClusterCols;
  int split = rank / kMulticastGroup;
};

// A tile of C, or a part of one.
struct TileCoord {
  int row, col;   // Of its first element.
  int matrix;     // Which GEMM of a batch, or which expert.
  int group_end;  // With kGrouped: where along M the tile's tokens end.

  __device__ TileCoord moved(int rows, int cols) const { return {row + rows, col + cols, matrix, group_end}; }
  __device__ int m() const { return kSwap ? col : row; }
  __device__ int n() const { return kSwap ? row : col; }

  // Rows of C from here on are not this tile's to store.
  __device__ int m_end(const GemmParams& p) const { return kGrouped ? group_end : p.m(); }

  // A's rows, and B's, in the GEMMs or the experts before this one. Experts share A, and each has its own B.
  __device__ u64 a_rows_before(const GemmParams& p) const { return kBatched ? u64(matrix) * p.m() : 0; }
  __device__ u64 b_rows_before(const GemmParams& p) const {
    return kBatched || kGrouped ? u64(matrix) * p.n() * kGateParts : 0;
  }

  // How many of the tile's kCols columns are loaded and multiplied. Only a swapped, grouped tile can be narrower.
  __device__ int width() const {
    if constexpr (kWidthStep == kCols) return kCols;
    return (max(group_end - col, 1) + kWidthStep - 1) / kWidthStep * kWidthStep;
  }
};

// The index of element (m, n) in the C that `tile` belongs to.
__device__ inline u64 out_index(const GemmParams& p, TileCoord tile, int m, int n) {
  return (tile.a_rows_before(p) + m) * p.n() + n;
}

// wgmma's accumulator layout: in each group of 8 columns, a thread holds two adjacent elements of one row,
// then the two that lie 8 rows below. fragment_row() and fragment_col() give the first of the four, in C.
using Accumulators = Accum[kMmaTiles][kCols / 2];
__device__ inline int fragment_row() { return threadIdx.x / 32 % 4 * 8 * kHalves + threadIdx.x % 32 / 4; }
__device__ inline int fragment_col() { return threadIdx.x % 4 * 2; }

// The producer needs few registers. What it gives up lets the consumers hold larger tiles.
__device__ inline void dealloc_producer_registers() {
  if constexpr (kProducerRegisters > 0) warpgroup_reg_dealloc<kProducerRegisters>();
}

__device__ inline void alloc_consumer_registers() {
  if constexpr (kConsumerRegisters > 0) warpgroup_reg_alloc<kConsumerRegisters>();
}

#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, kResidentCtas) CLUSTER void
