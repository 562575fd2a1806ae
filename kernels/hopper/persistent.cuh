// The producer of both persistent pipelines. It runs ahead across tiles, so a tile's first stages are
// already there when the consumers turn to it.
#pragma once
#include "ring.cuh"
#include "scheduler.cuh"

__device__ inline void produce_all_tiles(const Params& p, Scheduler tiles, Tile first) {
  if (Producer::is_this_thread()) {
    Producer producer;
    producer.load(p, first, 0, p.k_steps);
    for (tiles.advance(); tiles.has_tile(); tiles.advance()) producer.load(p, tiles.tile(), 0, p.k_steps);
    producer.close();
  }
}
