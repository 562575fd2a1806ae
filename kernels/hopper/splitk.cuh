// Split-K: kSplitK CTAs of one cluster each take a part of K for the same tile.
//
// For shapes with too few tiles to fill the GPU. The partial sums meet in the cluster's shared memory, in
// fp32 and in a fixed order: there is no workspace to reset, no second launch, and one rounding.
#include "mma.cuh"
#include "scheduler.cuh"

// A group is 8 columns of a band, or 4 accumulators a thread. Each CTA finishes a run of kShare groups.
constexpr int kGroupsPerBand = kCols / 8;
constexpr int kGroups = kBands * kGroupsPerBand;
constexpr int kShare = (kGroups + kSplitK - 1) / kSplitK;
constexpr int kGroupBytes = kConsumers * kWarpgroup * 16;
static_assert(kSplitK * kShare * kGroupBytes <= kStagingOffset, "the partial sums reuse the stages");

// Where this thread's part of a group lands in the CTA that finishes it.
__device__ inline Shared landing(int from_split, int group) {
  return shared_memory() + (from_split * kShare + group % kShare) * kGroupBytes + (threadIdx.x - kWarpgroup) * 16;
}

__device__ __forceinline__ float* values_of(Accumulators& acc, int group) {
  return &acc[group / kGroupsPerBand][group % kGroupsPerBand * 4];
}

__device__ inline void send_partials(Accumulators& acc, const Place& place) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int owner = group / kShare, rank = place.rank + (owner - place.split) * kTeam;
    if (owner != place.split)
      send(in_cta(landing(place.split, group), rank), values_of(acc, group), in_cta(partials_barrier(), rank));
  }
}

// Straight from registers: a share is too small to repay staging.
__device__ inline void store_group(const Params& p, const float* values, int first_row, int first_col) {
  const int lane = threadIdx.x % 32, col = first_col + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + threadIdx.x / 32 % 4 * 16 + lane / 4 + 8 * half;
    const u32 pair = pack(values[2 * half], values[2 * half + 1]);
    if (row >= p.rows || col >= p.cols) continue;
    if constexpr (kSwap) {
      p.out_elements[u64(col) * p.rows + row] = pair;
      if (col + 1 < p.cols) p.out_elements[u64(col + 1) * p.rows + row] = pair >> 16;
    } else {
      *reinterpret_cast<u32*>(&p.out_elements[u64(row) * p.cols + col]) = pair;
    }
  }
}

__device__ inline void finish_share(const Params& p, Accumulators& acc, const Place& place, Tile origin) {
  const int groups = max(0, min(kShare, kGroups - place.split * kShare));
  if (threadIdx.x == kWarpgroup) mbarrier_arrive_expecting(partials_barrier(), (kSplitK - 1) * groups * kGroupBytes);
  mbarrier_wait(partials_barrier(), 0);
#pragma unroll
  for (int owner = 0; owner < kSplitK; ++owner) {
    if (owner != place.split) continue;
#pragma unroll
    for (int group = owner * kShare; group < min(kGroups, (owner + 1) * kShare); ++group) {
      float* sum = values_of(acc, group);
#pragma unroll
      for (int from = 0; from < kSplitK; ++from) {
        if (from == owner) continue;
        float partial[4];
        load_shared(partial, landing(from, group));
        for (int i = 0; i < 4; ++i) sum[i] += partial[i];
      }
      store_group(p, sum, origin.row + group / kGroupsPerBand * 64, origin.col + group % kGroupsPerBand * 8);
    }
  }
}

KERNEL gemm(const __grid_constant__ Params p) {
  const Place place;
  const Tile tile = Scheduler(p).tile();
  const int first_step = p.k_steps * place.split / kSplitK;
  const int steps = p.k_steps * (place.split + 1) / kSplitK - first_step;
  open_ring(p, kConsumers);

  if (const int consumer = warpgroup_index() - 1; consumer < 0) {
    become_producer();
    if (Producer::is_this_thread()) {
      Producer producer;
      producer.load(p, tile, first_step, steps);
      producer.close();
    }
    __syncwarp();
    cluster_sync();
  } else {
    become_consumer();
    const int first_row = consumer * kBands * 64;
    Accumulators acc;
    Cursor cursor;
    multiply(acc, cursor, first_row, steps, [](int) {});
    cluster_sync();  // No CTA reads its stages any more.
    send_partials(acc, place);
    finish_share(p, acc, place, {tile.row + first_row, tile.col});
  }
}
