// The TMA pipeline: a circular buffer of shared-memory stages between the producer and the consumers.
//
// A stage's `full` barrier completes when TMA has delivered all its bytes. Its `empty` barrier completes
// when every warp that reads it has released it, in every CTA of the multicast group, since a multicast
// overwrites the stage in all of them.
#pragma once
#include "packed.cuh"
#include "scheduler.cuh"
#include "wgmma.cuh"

// This CTA's range of K, in main-loop steps.
struct KRange {
  int first, steps;

  __device__ explicit KRange(const GemmParams& p)
      : first(p.k_steps * ClusterCoord().split / kSplitK),
        steps(p.k_steps * (ClusterCoord().split + 1) / kSplitK - first) {}
};

struct PipelineState {
  int stage = 0;
  u32 phase = 0;
  int scale_slot = 0;  // Of the stage's first slice, with kBlockScaled.

  __device__ SmemAddr address() const { return smem_base() + stage * kStageBytes; }

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
    if (kBlockScaled && (scale_slot += kSlices) == kScaleSlots) scale_slot = 0;
  }

  __device__ void skip(int steps) {
    stage += steps;
    phase ^= stage / kStages % 2;
    stage %= kStages;
    if (kBlockScaled) scale_slot = (scale_slot + steps * kSlices) % kScaleSlots;
  }
};

// Nothing hides the latency of a kernel's first load, so producer and consumers split the set-up between
// them, and synchronise here. With dependent launch, no thread may touch a tensor before this.
__device__ inline void pipeline_init_sync() {
  __syncwarp();
  if constexpr (kMulticastGroup > 1) cluster_sync(); else barrier_sync_unaligned(kInitBarrier, kThreads);
  if constexpr (kDependentLaunch) launch_dependent_grids(), wait_on_dependent_grids();
}

// Returns the CTA's first tile, unless the problem is grouped. The tensor maps and the offsets are prefetched:
// they come from DRAM, and the first load needs them.
__device__ inline TileCoord producer_prologue(const GemmParams& p) {
  if (threadIdx.x == 0) {
    if (!kPacked) prefetch_tensor_map(p.x);
    prefetch_tensor_map(p.y);
  }
  if (kGrouped && !kDependentLaunch && 8 * threadIdx.x < p.experts) prefetch(p.offsets + 8 * threadIdx.x);
  const TileCoord first = kGrouped ? TileCoord{} : RasterScheduler(p).tile();
  // Packed weights need no tensor map, so DRAM can start on the first stage before the barriers are ready.
  if constexpr (kPacked && !kGrouped)
    if (warp_index() == 1 && elect_one()) TileStrips(p, first).prefetch(KRange(p).first);
  pipeline_init_sync();
  dealloc_producer_registers();
  return first;
}

// How many arrivals a warpgroup makes on each empty barrier: see consumer_release(), and release_packed().
constexpr int kReleases = kPacked ? kWarpgroup + 4 * (kMulticastGroup - 1) : 4 * kMulticastGroup;

// Initialises the barriers. `readers` is how many of this CTA's warpgroups read each stage.
// One lane does the full barriers and one the empty ones. An mbarrier's address has to be uniform across a
// warp, so a lane for each barrier would be serialised.
__device__ inline void consumer_prologue(int readers) {
  if (const int warp = warp_index() - kWarpgroup / 32; warp < 2 && elect_one()) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      mbarrier_init(full_barrier(warp * kStages + stage), warp ? readers * kReleases : 1 + kScaleWarps);
#pragma unroll
    for (int slot = 0; slot < kQueueSlots; ++slot)
      mbarrier_init(queue_full_barrier(warp * kQueueSlots + slot), warp ? kQueueReaders : 1);
    if (kSplitK > 1 && warp) mbarrier_init(partials_barrier(), 1);
    fence_barrier_init();
  }
  pipeline_init_sync();
  alloc_consumer_registers();
}

// Where TMA finds a box of A, or with kIsB of B, in the tensor maps that launch.py makes.
// A gated B has the axes [matrix][block of 8 rows][gate or up][row of the block][K], and `outer` counts both parts.
template <bool kIsB>
__device__ inline auto box_at(int inner, int outer, int matrix) {
  if constexpr (kIsB && kGated)
    return TmaCoord<5>{inner, 0, 0, outer / 16, matrix};
  else if constexpr (kBatched || (kIsB && kGrouped))
    return TmaCoord<3>{inner, outer, matrix};
  else
    return TmaCoord<2>{inner, outer};
}

// The one thread that issues every TMA load.
struct Producer {
  static constexpr Reader kReader = Reader::kThread;
  PipelineState state;
  ClusterCoord cta;
  Eviction of_b;

  __device__ void load(const GemmParams& p, TileCoord tile, KRange range) {
    of_b = p.streams_b ? Eviction::kFirst : Eviction::kNormal;
    const int width = tile.width();
    const TileStrips strips(p, tile);
#pragma unroll 1
    for (int step = range.first; step < range.first + range.steps; ++step) {
      // A new barrier counts the phase before its first as complete, so the first kStages loads do not wait.
      mbarrier_wait(empty_barrier(state.stage), state.phase ^ 1);
      mbarrier_arrive_expect_tx(full_barrier(state.stage), kSlices * (kXLines + width) * 128 + kWeightBytes);
      if constexpr (kPacked) strips.load(state.address(), step, full_barrier(state.stage));
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const SmemAddr x = state.address() + slice * kSliceBytes;
        const int k = (step * kSlices + slice) * kSliceK;
        if constexpr (!kPacked) load_slice</*kIsX=*/true>(x, p.x, k, tile);
        load_y(x + kXLines * 128, p, k, tile);
      }
      state.advance();
    }
  }

  // Keeps this CTA alive until the other CTAs' last arrivals have reached its barriers.
  __device__ void tail() {
    if constexpr (kMulticastGroup > 1)
      for (int i = 0; i < kStages; ++i, state.advance())
        mbarrier_wait(empty_barrier(state.stage), state.phase ^ 1);
  }

 protected:
  // A tile whose width varies takes a box for each kWidthStep tokens. The CTAs that share them take turns.
  __device__ void load_y(SmemAddr to, const GemmParams& p, int k, TileCoord tile) {
    if constexpr (kWidthStep == kCols) {
      load_slice</*kIsX=*/false>(to, p.y, k, tile);
    } else {
#pragma unroll 1
      for (int line = cta.row * kWidthStep; line < tile.width(); line += kClusterRows * kWidthStep)
        load_box</*kIsX=*/false>(to + line * 128, p.y, k, tile.col + line, tile.matrix);
    }
  }

 private:
  // The CTAs that need the same slice each load a share of its lines. A swizzled box is at most 128 bytes wide,
  // so a transposed operand takes one box for each 64 x 64 subtile.
  template <bool kIsX>
  __device__ void load_slice(SmemAddr to, const TensorMap& map, int k, TileCoord tile) {
    constexpr bool kTransposed = kIsX ? kTransposedX : kTransposedY;
    constexpr int kExtent = kIsX ? kRows : kCols, kSharers = kIsX ? kClusterCols : kClusterRows;
    const int first = kIsX ? tile.row * (kRows / kOutRows) : tile.col * (kCols / kOutCols);
    const int line = (kIsX ? cta.col : cta.row) * ((kTransposed ? 64 : kExtent) / kSharers);
    if constexpr (kTransposed) {
#pragma unroll
      for (int subtile = 0; subtile < kExtent / 64; ++subtile)
        load_box<kIsX>(to + subtile * kSubtileBytes + line * 128, map, first + 64 * subtile, k + line, tile.matrix);
    } else {
      load_box<kIsX>(to + line * 128, map, k, first + line, tile.matrix);
    }
  }

  // Loads one box into every CTA that shares the operand: X along a row of the cluster, and Y down a column.
  template <bool kIsX>
  __device__ void load_box(SmemAddr to, const TensorMap& map, int inner, int outer, int matrix) {
    constexpr int kSharers = kIsX ? kClusterCols : kClusterRows, kRankStride = kIsX ? kClusterRows : 1;
    constexpr bool kIsB = kIsX == kSwap;
    const auto box = box_at<kIsB>(inner, outer, matrix);
    if constexpr (kSharers == 1) {
      tma_load(to, map, box, full_barrier(state.stage), kIsB ? of_b : Eviction::kNormal);
    } else {
      u32 ranks = 0;
      for (int i = 0; i < kSharers; ++i) ranks |= 1u << (cta.rank + (i - (kIsX ? cta.col : cta.row)) * kRankStride);
      tma_load_multicast(to, map, box, full_barrier(state.stage), ranks);
    }
  }
};

// Called by a whole warp once its wgmmas have read the stage. A remote arrival releases only at CTA scope, as
// in CUTLASS: it publishes no write, and the reads are over. Cluster scope would cost a GPU-wide fence each step.
__device__ inline void consumer_release(int stage) {
  const int lane = threadIdx.x % 32;
  if constexpr (kMulticastGroup == 1) {
    if (lane == 0) mbarrier_arrive(empty_barrier(stage));
  } else {
    if (lane < kMulticastGroup)
      mbarrier_arrive_remote(map_shared_rank(empty_barrier(stage), ClusterCoord().split * kMulticastGroup + lane));
  }
}
