// Summing a tile over the kSplitK CTAs of a cluster that each took a part of K, and storing it.
//
// The partial sums meet in the cluster's shared memory, in 32 bits and in a fixed order: there is no
// workspace to reset, no second launch, and one rounding.
#pragma once
#include "fusion.cuh"
#include "sectors.cuh"

// This CTA's part of K, in stages.
struct KRange {
  int first, steps;

  __device__ explicit KRange(const Params& p)
      : first(p.k_steps * Place().split / kSplitK), steps(p.k_steps * (Place().split + 1) / kSplitK - first) {}
};

// A group is 8 columns of a band, or 4 accumulators a thread. Each CTA finishes a run of kShare groups.
constexpr int kGroupsPerBand = kCols / 8;
constexpr int kGroups = kBands * kGroupsPerBand;
constexpr int kShare = (kGroups + kSplitK - 1) / kSplitK;
constexpr int kGroupBytes = kConsumers * kWarpgroup * 16;
static_assert(kSplitK == 1 || kSplitK * kShare * kGroupBytes <= kStagingOffset, "the partial sums reuse the stages");

// Where this thread's part of a group lands in the CTA that finishes it.
__device__ inline Shared landing(int from_split, int group) {
  return shared_memory() + (from_split * kShare + group % kShare) * kGroupBytes + (threadIdx.x - kWarpgroup) * 16;
}

__device__ __forceinline__ Sum* values_of(Accumulators& acc, int group) {
  return &acc[group / kGroupsPerBand][group % kGroupsPerBand * 4];
}

__device__ inline void send_partials(Accumulators& acc, const Place& place) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int owner = group / kShare, rank = place.rank + (owner - place.split) * kTeam;
    const u32* words = reinterpret_cast<const u32*>(values_of(acc, group));
    if (owner != place.split) send(in_cta(landing(place.split, group), rank), words, in_cta(partials_barrier(), rank));
  }
}

// A thread's sums for a group, from all the splits.
__device__ inline const Sum* add_partials(Accumulators& acc, int group) {
  Sum* sum = values_of(acc, group);
#pragma unroll
  for (int from = 0; from < kSplitK; ++from) {
    if (from == group / kShare) continue;
    u32 partial[4];
    load_shared(partial, landing(from, group));
    for (int i = 0; i < 4; ++i) sum[i] += reinterpret_cast<const Sum&>(partial[i]);
  }
  return sum;
}

__device__ inline void finish_share(const Params& p, Accumulators& acc, const Place& place, Tile origin) {
  constexpr int kTogether = kSwap || kShare % 2 || kGroupsPerBand % 2 ? 1 : 2;
#pragma unroll
  for (int owner = 0; owner < kSplitK; ++owner) {
    if (owner != place.split) continue;
#pragma unroll
    for (int group = owner * kShare; group < min(kGroups, (owner + 1) * kShare); group += kTogether) {
      const Tile at{origin.row + group / kGroupsPerBand * 64, origin.col + group % kGroupsPerBand * 8};
      u32 pairs[kTogether][2];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) finish_group(p, pairs[i], add_partials(acc, group + i), {at.row, at.col + 8 * i});
      store_groups(p, pairs, at);
    }
  }
}

// Called by the consumers, each with the origin of its own rows.
__device__ inline void reduce_and_store(const Params& p, Accumulators& acc, Tile origin) {
  const Place place;
  if constexpr (kSplitK > 1) {
    cluster_sync();  // No CTA reads its stages any more.
    send_partials(acc, place);
    const int groups = max(0, min(kShare, kGroups - place.split * kShare));
    if (threadIdx.x == kWarpgroup) mbarrier_arrive_expecting(partials_barrier(), (kSplitK - 1) * groups * kGroupBytes);
    mbarrier_wait(partials_barrier(), 0);
  }
  finish_share(p, acc, place, origin);
}

// Called by the producer's warpgroup, since a cluster barrier counts every thread.
__device__ inline void stand_by_for_reduction() {
  __syncwarp();
  if constexpr (kSplitK > 1) cluster_sync();
}
