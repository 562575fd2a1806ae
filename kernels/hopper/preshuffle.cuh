// Weight preshuffle, for MX with few rows of A: the weights are read once, still packed.
//
// Only the activations go through the conversion pass, and the weights start to load while it runs. Otherwise
// this is the split-K pipeline, with the packed weights of packed.cuh.
#include "mainloop.cuh"
#include "reduce.cuh"

__device__ inline void load_weights_and_activations(const GemmParams& p, TileCoord tile, KRange range) {
  const TileStrips strips(p, tile);
  const auto load_weights = [&](PipelineState at, int step) {
    mbarrier_arrive_expect_tx(full_barrier(at.stage), kSlices * kSliceBytes + kWeightBytes);
    strips.load(at.address(), step, full_barrier(at.stage));
  };
  // This kernel starts while the activations are still being converted. The weights need not wait for that,
  // nor the D operands: the conversion is an ordinary launch, so all that was ahead of it has ended.
  for (int i = 0; i < min(kStages, range.steps); ++i) load_weights({i}, range.first + i);
  wait_on_dependent_grids();

  PipelineState state;
  for (int step = range.first; step < range.first + range.steps; ++step, state.advance()) {
    if (step >= range.first + kStages) {
      mbarrier_wait(empty_barrier(state.stage), state.phase ^ 1);
      load_weights(state, step);
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      tma_load(state.address() + slice * kSliceBytes, p.y, TmaCoord<2>{(step * kSlices + slice) * kSliceK, tile.col},
               full_barrier(state.stage), Eviction::kNormal);
  }
}

KERNEL gemm(const __grid_constant__ GemmParams p) {
  if (const int consumer = consumer_index(); consumer < 0) {
    const KRange range(p);
    const TileCoord tile = producer_prologue(p);
    if (warp_index() == 0 && elect_one()) load_weights_and_activations(p, tile, range);
    join_reduction_barrier();
  } else {
    consumer_prologue(kConsumers);
    const KRange range(p);
    const TileCoord tile = TileScheduler(p).tile();
    const TileCoord origin = tile.moved(consumer * kMmaTiles * kMmaRows, 0);
    prefetch_fused(p, origin);
    Accumulators acc;
    PipelineState state;
    mainloop(acc, state, tile, consumer * kMmaTiles * 64, range.steps, [](int) {});
    reduce_and_store(p, acc, origin);
  }
}
