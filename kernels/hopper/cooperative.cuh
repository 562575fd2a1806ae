// Cooperative, persistent: the consumers share each tile by rows.
//
// This allows the largest tiles, which move the fewest bytes for each product. The price is that the
// tensor cores stand still during the epilogue, unless it is spread over the next tile's main loop.
#include "epilogue.cuh"
#include "mma.cuh"
#include "persistent.cuh"

// Often enough to be done early in the tile, seldom enough that a store never waits for the one before.
constexpr int kStepsPerChunk = 2;

KERNEL gemm(const __grid_constant__ Params p) {
  if (const int consumer = consumer_index(); consumer < 0) {
    produce_all_tiles(p);
  } else {
    open_ring_as_consumer(kConsumers);
    Scheduler tiles(p);
    const int first_row = consumer * kBands * 64;
    Epilogue epilogue(p, consumer);
    Cursor cursor;
    for (; tiles.has_tile(); tiles.advance()) {
      Accumulators acc;
      const Tile tile = tiles.tile();
      const Tile origin{tile.row + first_row, tile.col};
      prefetch_fused(p, origin);
      multiply(acc, cursor, first_row, p.k_steps, [&](int step) {
        if (kOverlapEpilogue && step % kStepsPerChunk == 0) epilogue.store_one_chunk();
      });
      if (kOverlapEpilogue) epilogue.flush();
      epilogue.hold(acc, origin);
      if (!kOverlapEpilogue) epilogue.flush();
    }
    if (kOverlapEpilogue) epilogue.flush();
    epilogue.close();
  }
}
