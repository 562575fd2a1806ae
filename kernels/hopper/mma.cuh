// The consumers' main loop.
#pragma once
#include "ring.cuh"

// Describes lines of 128 bytes of K in the 128-byte swizzle, as TMA wrote them. Adding n moves it 16n bytes.
__device__ inline u64 describe(Shared address) {
  constexpr u64 kLeadingOffset = 1;        // Unused when swizzled.
  constexpr u64 kGroupStride = 1024 / 16;  // From one group of 8 lines to the next.
  constexpr u64 kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | kLeadingOffset << 16 | kGroupStride << 32 | kSwizzle128 << 62;
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma writes its registers late. This keeps the compiler from moving a read of them above the wait.
__device__ inline void pin(Accumulators& acc) {
#pragma unroll
  for (int band = 0; band < kBands; ++band)
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) asm volatile("" : "+f"(acc[band][i])::"memory");
}

__device__ inline void issue_stage(Accumulators& acc, Shared stage, int first_row, bool accumulate) {
  const u64 x = describe(stage + first_row * 128), y = describe(stage + kRows * 128);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * kSlices; ++i) {
    const int offset = i / 4 * kSliceBytes + i % 4 * 32;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      wgmma(acc[band], x + (offset + band * 64 * 128) / 16, y + offset / 16, accumulate || i > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Sets `acc` to the sum over the next `steps` stages, for this warpgroup's rows of the tile.
// `meanwhile(step)` runs while the tensor cores work on that step.
template <class Meanwhile>
__device__ inline void multiply(Accumulators& acc, Cursor& cursor, int first_row, int steps, Meanwhile meanwhile) {
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    mbarrier_wait(full_barrier(cursor.stage), cursor.phase);
    issue_stage(acc, cursor.address(), first_row, step > 0);
    // Only the step before is waited for, so the tensor cores always have the next one queued.
    wgmma_wait<1>();
    if (step > 0) release(previous);
    meanwhile(step);
    previous = cursor.stage;
    cursor.advance();
  }
  wgmma_wait<0>();
  pin(acc);
  release(previous);
}
