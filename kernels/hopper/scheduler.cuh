// Which tiles a CTA takes, and in what order.
//
// The unit of work is a patch: one tile for each CTA of a team. Patches are numbered along one axis in
// strips kRasterWidth wide, so that those in flight together cover a compact area and share lines in L2.
#pragma once
#include "kernel.cuh"

struct Scheduler {
  u32 across, along;  // Patches.
  u32 patch = blockIdx.x / kCluster;

  __device__ explicit Scheduler(const Params& p) {
    const u32 down = (p.rows - 1u) / (kRows * kClusterRows) + 1;
    const u32 right = (p.cols - 1u) / (kCols * kClusterCols) + 1;
    along = kRasterAlongRows ? down : right;
    across = kRasterAlongRows ? right : down;
  }

  __device__ bool has_tile() const { return patch < across * along; }
  __device__ void advance() { patch += gridDim.x / kCluster; }

  __device__ Tile tile() const {
    const u32 strip = patch / (kRasterWidth * along), within = patch % (kRasterWidth * along);
    const u32 width = min(u32(kRasterWidth), across - strip * kRasterWidth);
    const u32 i = strip * kRasterWidth + within % width;
    // Every other strip runs backwards, to begin with the lines that the last one left in L2.
    const u32 j = strip % 2 ? along - 1 - within / width : within / width;
    const Place place;
    return {int((kRasterAlongRows ? j : i) * kClusterRows + place.row) * kRows,
            int((kRasterAlongRows ? i : j) * kClusterCols + place.col) * kCols};
  }
};
