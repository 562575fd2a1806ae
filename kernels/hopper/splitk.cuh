// Split-K: kSplitK CTAs of one cluster each take a part of K for the same tile.
//
// For shapes with too few tiles to fill the GPU. With kSplitK = 1 it is a plain kernel of one tile a CTA.
#include "mma.cuh"
#include "reduce.cuh"
#include "scheduler.cuh"

KERNEL gemm(const __grid_constant__ Params p) {
  prefetch_maps(p);
  const Tile tile = Scheduler(p).tile();
  const KRange range(p);
  open_ring(kConsumers);

  if (const int consumer = warpgroup_index() - 1; consumer < 0) {
    become_producer();
    if (Producer::is_this_thread()) {
      Producer producer;
      producer.load(p, tile, range.first, range.steps);
      producer.close();
    }
    stand_by_for_reduction();
  } else {
    become_consumer();
    const int first_row = consumer * kBands * 64;
    const Tile origin{tile.row + first_row, tile.col};
    prefetch_fused(p, origin);
    Accumulators acc;
    Cursor cursor;
    multiply(acc, cursor, first_row, range.steps, [](int) {});
    reduce_and_store(p, acc, origin);
  }
}
