// The ring of stages between the producer and the consumers.
//
// A stage's `full` barrier completes when TMA has delivered all its bytes. Its `empty` barrier completes
// when every warp that reads it has let go, in every CTA of the team, since a multicast overwrites the
// stage in all of them.
#pragma once
#include "scheduler.cuh"
#include "wgmma.cuh"

struct Cursor {
  int stage = 0;
  u32 phase = 0;

  __device__ Shared address() const { return shared_memory() + stage * kStageBytes; }

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  __device__ void skip(int steps) {
    stage += steps;
    phase ^= stage / kStages % 2;
    stage %= kStages;
  }
};

// Nothing hides the time to a kernel's first load, so the two roles share the set-up, and meet here.
__device__ inline void open_ring() {
  __syncwarp();
  if constexpr (kTeam > 1) cluster_sync(); else barrier_sync(kOpeningBarrier, kThreads);
  if constexpr (kDependentLaunch) let_next_kernel_start(), wait_for_kernel_ahead();
}

// Gives the CTA's first tile. The descriptors come from DRAM, and the first load has to wait for them.
__device__ inline Tile open_ring_as_producer(const Params& p) {
  if (threadIdx.x == 0) {
    if (!kPreshuffle) tma_prefetch_map(p.x);
    tma_prefetch_map(p.y);
  }
  const Tile first = Scheduler(p).tile();
  open_ring();
  become_producer();
  return first;
}

// `readers` is how many of this CTA's warpgroups read each stage. An mbarrier's address has to be the same
// across a warp, so lanes that took one each would only queue.
__device__ inline void open_ring_as_consumer(int readers) {
  if (const int warp = warp_index() - kWarpgroup / 32; warp < 2 && elect_one()) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      mbarrier_init(full_barrier(warp * kStages + stage), warp ? readers * 4 * kTeam : 1);
    if (kSplitK > 1 && warp) mbarrier_init(partials_barrier(), 1);
    mbarrier_publish_init();
  }
  open_ring();
  become_consumer();
}

// The one thread that issues every load.
struct Producer {
  Cursor cursor;
  Place place;

  __device__ static bool is_this_thread() { return warp_index() == 0 && elect_one(); }

  __device__ void load(const Params& p, Tile tile, int first_step, int steps) {
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      // A new barrier counts the phase before its first as complete, so the first lap does not wait.
      mbarrier_wait(empty_barrier(cursor.stage), cursor.phase ^ 1);
      mbarrier_arrive_expecting(full_barrier(cursor.stage), kStageBytes);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const Shared x = cursor.address() + slice * kSliceBytes;
        const int k = (step * kSlices + slice) * kSliceK;
        load_slice<kRows, kTransposedX, kClusterCols, kClusterRows>(x, p.x, k, tile.row, place.col);
        load_slice<kCols, kTransposedY, kClusterRows, 1>(x + kRows * 128, p.y, k, tile.col, place.row);
      }
      cursor.advance();
    }
  }

  // A CTA's barriers must outlive the other CTAs' last arrivals on them.
  __device__ void close() {
    if constexpr (kTeam > 1)
      for (int i = 0; i < kStages; ++i, cursor.advance())
        mbarrier_wait(empty_barrier(cursor.stage), cursor.phase ^ 1);
  }

 private:
  // A swizzled box is at most 128 bytes wide, so a transposed operand takes a box for each square.
  template <int kExtent, bool kTransposed, int kSharers, int kRankStride>
  __device__ void load_slice(Shared to, const TensorMap& map, int k, int first, int share) {
    if constexpr (kTransposed) {
#pragma unroll
      for (int square = 0; square < kExtent / 64; ++square)
        load_share<64, kSharers, kRankStride>(to + square * kSquareBytes, map, first + 64 * square, k, share);
    } else {
      load_share<kExtent, kSharers, kRankStride>(to, map, k, first, share);
    }
  }

  // kSharers CTAs, kRankStride apart, need the same kLines. Each fetches its share for all of them.
  template <int kLines, int kSharers, int kRankStride>
  __device__ void load_share(Shared to, const TensorMap& map, int inner, int first_line, int share) {
    if constexpr (kSharers == 1) {
      tma_load(to, map, inner, first_line, full_barrier(cursor.stage));
    } else {
      u32 ranks = 0;
      for (int i = 0; i < kSharers; ++i) ranks |= 1u << (place.rank + (i - share) * kRankStride);
      const int line = share * (kLines / kSharers);
      tma_multicast(to + line * 128, map, inner, first_line + line, full_barrier(cursor.stage), ranks);
    }
  }
};

// Called by a whole warp once its wgmmas have read the stage.
__device__ inline void release(int stage) {
  const int lane = threadIdx.x % 32;
  if constexpr (kTeam == 1) {
    if (lane == 0) mbarrier_arrive(empty_barrier(stage));
  } else {
    if (lane < kTeam) mbarrier_arrive_remote(in_cta(empty_barrier(stage), Place().split * kTeam + lane));
  }
}
