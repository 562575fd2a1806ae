// Which tiles a CTA takes, and in what order.
//
// The unit of work is a patch: one tile for each CTA of a team. Patches are numbered along one axis in
// strips kRasterWidth wide, so that those in flight together cover a compact area and share lines in L2.
#pragma once
#include "kernel.cuh"

struct Scheduler {
  const Raster& raster;
  u32 patch = blockIdx.x / kCluster;

  __device__ explicit Scheduler(const Params& p) : raster(p.raster) {}

  __device__ bool has_tile() const { return patch < raster.patches; }
  __device__ void advance() { patch += gridDim.x / kCluster; }

  __device__ Tile tile() const {
    const u32 strip = raster.per_strip.quotient(patch), within = patch - strip * raster.per_strip.value;
    const bool whole = strip < raster.whole_strips;
    const u32 depth = whole ? within / kRasterWidth : raster.last_width.quotient(within);
    const u32 i = strip * kRasterWidth + within - depth * (whole ? kRasterWidth : raster.last_width.value);
    // Every other strip runs backwards, to begin with the lines that the last one left in L2.
    const u32 j = strip % 2 ? raster.along - 1 - depth : depth;
    const Place place;
    return {int((kRasterAlongRows ? j : i) * kClusterRows + place.row) * kRows,
            int((kRasterAlongRows ? i : j) * kClusterCols + place.col) * kCols};
  }
};
