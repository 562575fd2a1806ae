// Ping-pong, persistent: two consumers take whole tiles in turn.
//
// One multiplies while the other stores, so the tensor cores never wait for an epilogue. The price is
// that a tile has to fit in one warpgroup's registers.
#include "epilogue.cuh"
#include "mma.cuh"
#include "persistent.cuh"

KERNEL gemm(const __grid_constant__ Params p) {
  if (const int consumer = consumer_index(); consumer < 0) {
    produce_all_tiles(p);
  } else {
    open_ring_as_consumer(1);
    Scheduler tiles(p);
    Epilogue epilogue(p, consumer);
    Cursor cursor;
    if (consumer == 1) tiles.advance(), cursor.skip(p.k_steps);
    for (bool opens = consumer == 0; tiles.has_tile(); opens = false) {
      Accumulators acc;
      const Tile tile = tiles.tile();
      prefetch_fused(p, tile);
      tiles.advance();  // To the other consumer's tile.

      // Turns also keep a consumer from getting a lap ahead in the ring, where phases would look alike.
      if (!opens) barrier_sync(kTurnBarrier + consumer, 2 * kWarpgroup);
      multiply(acc, cursor, 0, p.k_steps, [&](int step) {
        if (step == p.k_steps - 1 && tiles.has_tile()) barrier_arrive(kTurnBarrier + 1 - consumer, 2 * kWarpgroup);
      });
      epilogue.hold(acc, tile);
      epilogue.flush();

      tiles.advance();
      cursor.skip(p.k_steps);
    }
    epilogue.close();
  }
}
