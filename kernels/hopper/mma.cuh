// The consumers' main loop.
#pragma once
#include "ring.cuh"
#include "wgmma.cuh"

// The operands of each wgmma in one stage. A part is a quarter of a slice's K.
struct Stage {
  u64 first_x, first_y;

  __device__ Stage(Cursor cursor, int first_row)
      : first_x(describe<kTransposedX>(cursor.address() + first_row * 128)),
        first_y(describe<kTransposedY>(cursor.address() + kRows * 128)) {}

  __device__ u64 x(int part, int band) const { return first_x + (offset(part, kTransposedX) + band * kSquareBytes) / 16; }
  __device__ u64 y(int part) const { return first_y + offset(part, kTransposedY) / 16; }

 private:
  __device__ static int offset(int part, bool transposed) {
    return part / 4 * kSliceBytes + part % 4 * (transposed ? kSquareBytes : 128) / 4;
  }
};

__device__ inline void clear(Accumulators& acc) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) acc[band][i] = 0;
    pin(acc[band]);
  }
}

// The sums stay in the tensor cores' accumulators from the first step to the last.
template <class Meanwhile>
__device__ inline void multiply_through(Accumulators& acc, Cursor& cursor, int first_row, int steps, Meanwhile meanwhile) {
  // The first wgmma ignores what is there, but the compiler cannot tell: it would keep the last tile's sums
  // alive through an epilogue that needs their registers.
  if constexpr (kFused) clear(acc);
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    mbarrier_wait(full_barrier(cursor.stage), cursor.phase);
    const Stage stage(cursor, first_row);
    wgmma_begin();
#pragma unroll
    for (int part = 0; part < 4 * kSlices; ++part)
#pragma unroll
      for (int band = 0; band < kBands; ++band) wgmma(acc[band], stage.x(part, band), stage.y(part), step || part);
    wgmma_commit();
    // Only the step before is waited for, so the tensor cores always have the next one queued.
    wgmma_wait<1>();
    if (step > 0) release(previous);
    meanwhile(step);
    previous = cursor.stage;
  }
  wgmma_wait<0>();
  release(previous);
#pragma unroll
  for (int band = 0; band < kBands; ++band) pin(acc[band]);
}

// FP8 wgmma keeps only about 14 bits of its sum. So each slice starts from zero and is added in real fp32,
// while the tensor cores serve the other consumer.
template <class Meanwhile>
__device__ inline void multiply_promoting(Accumulators& acc, Cursor& cursor, int first_row, int steps, Meanwhile meanwhile) {
  clear(acc);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    mbarrier_wait(full_barrier(cursor.stage), cursor.phase);
    const Stage stage(cursor, first_row);
#pragma unroll
    for (int piece = 0; piece < kSlices * kBands; ++piece) {
      const int first_part = piece / kBands * 4, band = piece % kBands;
      Sum sums[kCols / 2];
      wgmma_begin();
#pragma unroll
      for (int part = first_part; part < first_part + 4; ++part)
        wgmma(sums, stage.x(part, band), stage.y(part), part > first_part);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
      if (piece == kSlices * kBands - 1) release(cursor.stage);
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) acc[band][i] += sums[i];
      pin(acc[band]);
    }
    meanwhile(step);
  }
}

// Sets `acc` to the sum over the next `steps` stages, for this warpgroup's rows of the tile.
// `meanwhile(step)` is called once in each step.
template <class Meanwhile>
__device__ inline void multiply(Accumulators& acc, Cursor& cursor, int first_row, int steps, Meanwhile meanwhile) {
  if constexpr (kPromote)
    multiply_promoting(acc, cursor, first_row, steps, meanwhile);
  else
    multiply_through(acc, cursor, first_row, steps, meanwhile);
}
