// MX to bf16. Hopper has no MX instruction, and bf16 holds every scaled element exactly.
//
// Elements come out in pairs, but not in their own order. A dot product does not mind, since A and B
// both go through here.
#pragma once
#include "kernel.cuh"

// An E8M0 byte as a pair of bf16. Its smallest code is a subnormal and its largest is NaN: both set one more bit.
__device__ inline u32 decode_scale(u32 code) { return (code << 7 | (code % 255 == 0) << 6) * 0x10001; }

// Eight elements, packed in kMxBits / 4 words, become four pairs.
__device__ inline void decode_eight(u32* pairs, const u32* words, u32 scale) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 pair;
    if constexpr (kMxBits == 4) {
      // Nibbles i and i + 4. Their exponent and mantissa go to bits 8 to 6 of a bf16 and their sign to bit 15,
      // which reads as the value times 2^-126, subnormals included.
      constexpr u32 kTwoTo126 = 0x7E807E80;
      pair = multiply_pairs((words[0] >> 4 * i & 0x000F000F) * (1 << 6 | 1 << 12) & 0x81C081C0, kTwoTo126);
    } else {
      pair = widen_fp8_pair(words[i / 2] >> i % 2 * 16);
    }
    pairs[i] = multiply_pairs(pair, scale);
  }
}

// Filled in by conversion.py. An eighth is 8 elements.
struct Conversion {
  const u32* values;
  const unsigned char* scales;
  u32* pairs;
  u64 eighths;
};

struct ConversionParams {
  Conversion a, b;
  u32 eighths_per_line, pairs_per_line;
};

constexpr int kConvertThreads = 256;
constexpr int kEighthsPerThread = kPreshuffle ? 1 : 4;  // Loads in flight. Few activations want many threads.

// The pass before the GEMM, on every call. A's CTAs come first, then B's.
extern "C" __global__ __launch_bounds__(kConvertThreads) void convert(const __grid_constant__ ConversionParams p) {
  if constexpr (kPreshuffle) let_next_kernel_start();
  constexpr int kPerCta = kConvertThreads * kEighthsPerThread;
  const u32 a_ctas = (p.a.eighths + kPerCta - 1) / kPerCta;
  const Conversion& c = blockIdx.x < a_ctas ? p.a : p.b;
  const u64 first = u64(blockIdx.x < a_ctas ? blockIdx.x : blockIdx.x - a_ctas) * kPerCta + threadIdx.x;

  u32 words[kEighthsPerThread][kMxBits / 4], scales[kEighthsPerThread];
#pragma unroll
  for (int i = 0; i < kEighthsPerThread; ++i) {
    const u64 eighth = min(first + i * kConvertThreads, c.eighths - 1);
    scales[i] = __ldg(c.scales + eighth / 4);
    for (int word = 0; word < kMxBits / 4; ++word) words[i][word] = __ldg(c.values + eighth * (kMxBits / 4) + word);
  }
#pragma unroll
  for (int i = 0; i < kEighthsPerThread; ++i) {
    const u64 eighth = first + i * kConvertThreads;
    if (eighth >= c.eighths) return;
    u32 pairs[4];
    decode_eight(pairs, words[i], decode_scale(scales[i]));
    if constexpr (kPreshuffle) {
      // Within 128 elements, pair j of scale block q goes to 4j + q: where wgmma pairs it with the weights
      // that lane q of each quad decodes.
      const u32 k = eighth % p.eighths_per_line;
      u32* slab = c.pairs + eighth / p.eighths_per_line * p.pairs_per_line + k / 16 * 64;
      for (int j = 0; j < 4; ++j) slab[4 * (k % 4 * 4 + j) + k % 16 / 4] = pairs[j];
    } else {
      reinterpret_cast<uint4*>(c.pairs)[eighth] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}
