// Stands in for kernels/hopper/ptx.cuh. The instructions are in ptx.cpp, which is compiled only once.
// This includes no standard header, since parsing those would take longer than compiling a kernel.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define asm
#define volatile(...)
#ifndef offsetof
#define offsetof __builtin_offsetof
#endif

using u32 = unsigned;
using u64 = unsigned long long;
using Half = unsigned short;
using SmemAddr = u32;
struct float2 { float x, y; };
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
struct Index { u32 x; };
extern Index threadIdx, blockIdx, gridDim;

// As the fake driver in conftest.py writes it.
struct alignas(64) TensorMap {
  unsigned char* address;
  int element_bytes, rank, interleave, swizzle, l2_promotion, fill;
  int sizes[5], box[5];  // The contiguous axis first.
  long stride_bytes[5];
};

template <int kRank> struct TmaCoord { int at[kRank]; };

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* from) { return *from; }
inline float fminf(float a, float b) { return __builtin_fminf(a, b); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline void red_add(float* to, float value) { *to += value; }
inline void red_add(float2* to, float2 two) { to->x += two.x, to->y += two.y; }
inline void prefetch(const void*) {}
inline void bulk_prefetch(const void*, int) {}
inline void prefetch_tensor_map(const TensorMap&) {}
inline void fence_barrier_init() {}
inline void fence_release_shared() {}
inline void launch_dependent_grids() {}
inline void wait_on_dependent_grids() {}
inline void fence_async_proxy() {}
template <int> void warpgroup_reg_dealloc() {}
template <int> void warpgroup_reg_alloc() {}
inline int warp_index() { return threadIdx.x / 32; }
inline bool elect_one() { return threadIdx.x % 32 == 0; }

SmemAddr smem_base();
SmemAddr map_shared_rank(SmemAddr address, int rank);
void __syncwarp();
void barrier_sync(int id, int threads);
inline void barrier_sync_unaligned(int id, int threads) { barrier_sync(id, threads); }
void barrier_arrive(int id, int threads);
void cluster_sync();
int shfl(int value, int lane);
inline u32 shfl_xor_1(u32 value) { return shfl(value, threadIdx.x % 32 ^ 1); }
inline int shfl_up(int value, int distance) { return shfl(value, threadIdx.x % 32 - (threadIdx.x % 32 >= distance) * distance); }
u32 movmatrix_trans(u32 pair);
void mbarrier_init(SmemAddr barrier, int arrivals);
void mbarrier_arrive(SmemAddr barrier);
void mbarrier_arrive_remote(SmemAddr barrier);
void mbarrier_arrive_expect_tx(SmemAddr barrier, int bytes);
void mbarrier_wait(SmemAddr barrier, u32 phase);
inline void mbarrier_wait_cluster(SmemAddr barrier, u32 phase) { mbarrier_wait(barrier, phase); }
void bulk_load(SmemAddr to, const void* from, int bytes, SmemAddr barrier);
void tma_store_commit();
void cp_async(SmemAddr to, const float* from);
void cp_async_track(SmemAddr barrier);
inline void cp_async_wait_all() {}
void store_shared(SmemAddr to, const u32* words);
float load_shared_float(SmemAddr from);
float2 load_shared_float2(SmemAddr from);
void st_async(SmemAddr to, const u32* words, SmemAddr barrier);
void load_shared(u32* words, SmemAddr from);
u32 load_shared_u16(SmemAddr from);
u32 load_shared_u32(SmemAddr from);
void ldmatrix(u32* matrices, SmemAddr row);
void mma_sync(float* d, const u32* x, const u32* y);
template <bool> void mma_sync(float* d, const u32* x, const u32* y) { mma_sync(d, x, y); }
u32 on_pairs(bool fp16, bool subtract, u32 a, u32 b);
template <bool kFp16 = false> u32 mul_pairs(u32 a, u32 b) { return on_pairs(kFp16, false, a, b); }
template <bool kFp16> u32 sub_pairs(u32 a, u32 b) { return on_pairs(kFp16, true, a, b); }
inline u32 both(u32 pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001; }
inline u32 and_or(u32 a, u32 mask, u32 b) { return a & mask | b; }
inline float __uint_as_float(u32 bits) { return reinterpret_cast<float&>(bits); }
u32 fp8x2_to_bf16x2(unsigned short two);

void tma_load(SmemAddr to, const TensorMap& map, const int* first, int rank, SmemAddr barrier);
void tma_store(const TensorMap& map, const int* first, int rank, SmemAddr from);
template <int kRank> void tma_store(const TensorMap& map, TmaCoord<kRank> box, SmemAddr from) { tma_store(map, box.at, kRank, from); }
enum class Eviction { kNormal, kFirst };
template <int kRank> void tma_load(SmemAddr to, const TensorMap& map, TmaCoord<kRank> box, SmemAddr barrier, Eviction) { tma_load(to, map, box.at, kRank, barrier); }
template <int kRank>
void tma_load_multicast(SmemAddr to, const TensorMap& map, TmaCoord<kRank> box, SmemAddr barrier, unsigned short ranks) {
  for (int rank = 0; rank < 16; ++rank)
    if (ranks >> rank & 1) tma_load(map_shared_rank(to, rank), map, box, map_shared_rank(barrier, rank), {});
}

void tma_store_wait(u32 pending);
template <int kPending> void tma_store_wait() { tma_store_wait(kPending); }

void stmatrix(SmemAddr row, const u32* registers, int count, bool transpose);
template <bool kTranspose, class... Registers>
void stmatrix(SmemAddr row, Registers... registers) {
  const u32 own[] = {registers...};
  stmatrix(row, own, sizeof...(registers), kTranspose);
}

// What instance.hpp needs for the instructions that are in an instance's own source.
struct WgmmaShape { int cols, k; bool transposed_x, transposed_y; };
void wgmma_from_shared(WgmmaShape shape, float* products, u64 x, u64 y);
void wgmma_from_registers(WgmmaShape shape, float* products, const u32 (&x)[4], u64 y);
float to_float(Half bits);
u32 round_to_bf16(float x);
u32 round_to_fp16(float x);

// Runs `kernel` in every thread of a grid. Gives the fault, or null.
const char* run_grid(void (*kernel)(), int grid, int cluster, int threads, int shared_bytes);
