// Split-K: kSplitK CTAs of one cluster each take a part of K for the same tile.
//
// For shapes with too few tiles to fill the GPU. With kSplitK = 1 it is a plain kernel of one tile a CTA.
#include "mma.cuh"
#include "reduce.cuh"

KERNEL gemm(const __grid_constant__ Params p) {
  if (const int consumer = consumer_index(); consumer < 0) {
    const KRange range(p);
    const Tile tile = open_ring_as_producer(p);
    if (Producer::is_this_thread()) {
      Producer producer;
      producer.load(p, tile, range.first, range.steps);
      producer.close();
    }
    stand_by_for_reduction();
  } else {
    open_ring_as_consumer(kConsumers);
    const KRange range(p);
    const Tile tile = Scheduler(p).tile();
    const int first_row = consumer * kBands * 64;
    const Tile origin{tile.row + first_row, tile.col};
    prefetch_fused(p, origin);
    Accumulators acc;
    Cursor cursor;
    multiply(acc, cursor, first_row, range.steps, [](int) {});
    reduce_and_store(p, acc, origin);
  }
}
