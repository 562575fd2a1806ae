// The PTX that the kernels need, one instruction to a function. NVRTC has no standard headers.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using Half = unsigned short;  // The bits of a bf16 or an fp16.

// An address in shared memory. One from map_shared_rank() may lie in another CTA of the cluster.
using SmemAddr = u32;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline SmemAddr smem_base() {
  // The 128-byte swizzle repeats every 1024 bytes, and is keyed to the address.
  extern __shared__ __align__(1024) char base[];
  return static_cast<SmemAddr>(__cvta_generic_to_shared(base));
}

// Goes through a shuffle so that the compiler knows it to be the same across the warp.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a converged warp, always the same one.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ inline u32 shfl_xor_1(u32 value) { return __shfl_xor_sync(~0u, value, 1); }
__device__ inline int shfl(int value, int lane) { return __shfl_sync(~0u, value, lane); }

// The value of the lane `distance` below. A lane that has none gets its own.
__device__ inline int shfl_up(int value, int distance) { return __shfl_up_sync(~0u, value, distance); }

// Transposes an 8x8 matrix of 16-bit elements, of which quad i holds row i.
__device__ inline u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <int kRegisters>
__device__ inline void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Programmatic dependent launch. The first lets the next kernel in the stream start early. The second waits
// until the previous kernel has ended and its writes are visible.
__device__ inline void launch_dependent_grids() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_on_dependent_grids() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Named barriers and clusters

__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// For warps that come from different places in the code. barrier_sync() needs them all at one instruction.
__device__ inline void barrier_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The wait acquires. The arrival is relaxed, since a releasing one would wait for a GPU-wide fence. So it
// orders only what fence_barrier_init() or fence_release_shared() has released before it.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Releases to the cluster this thread's accesses to its own CTA's shared memory.
__device__ inline void fence_release_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else  // Older compilers have only the GPU-wide fence.
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

__device__ inline SmemAddr map_shared_rank(SmemAddr address, int rank) {
  SmemAddr mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// ---- mbarriers: a phase completes once its arrivals and its expected bytes are all in

__device__ inline void mbarrier_init(SmemAddr barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void mbarrier_arrive(SmemAddr barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_remote(SmemAddr barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(SmemAddr barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void mbarrier_wait(SmemAddr barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier), "r"(phase)
      : "memory");
}

// Also acquires what other CTAs wrote with st_async(). mbarrier_wait() acquires only at CTA scope.
__device__ inline void mbarrier_wait_cluster(SmemAddr barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier), "r"(phase)
      : "memory");
}

// ---- TMA. It reads zeros beyond a matrix's edge and drops writes there, which takes care of partial tiles.

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts in its tensor, the contiguous axis first.
template <int kRank>
struct TmaCoord {
  int at[kRank];
};

// How soon L2 gives up the lines that a load brings in. These are the encodings of PTX's cache policies.
enum class Eviction : u64 { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

#define TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"

template <int kRank>
__device__ inline void tma_load(SmemAddr to, const TensorMap& map, TmaCoord<kRank> box, SmemAddr barrier,
                                Eviction eviction) {
  const int* at = box.at;
  const u64 policy = u64(eviction);
  if constexpr (kRank == 2)
    asm volatile(TMA_LOAD(2) ".L2::cache_hint [%0], [%1, {%4, %5}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "l"(policy), "r"(at[0]), "r"(at[1]) : "memory");
  else if constexpr (kRank == 3)
    asm volatile(TMA_LOAD(3) ".L2::cache_hint [%0], [%1, {%4, %5, %6}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
  else
    asm volatile(TMA_LOAD(5) ".L2::cache_hint [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                 "r"(at[4]) : "memory");
}

// One read from L2 lands at the same address, and counts on the same barrier, in every CTA of `ranks`.
template <int kRank>
__device__ inline void tma_load_multicast(SmemAddr to, const TensorMap& map, TmaCoord<kRank> box, SmemAddr barrier,
                                          unsigned short ranks) {
  const int* at = box.at;
  if constexpr (kRank == 2)
    asm volatile(TMA_LOAD(2) ".multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "h"(ranks), "r"(at[0]), "r"(at[1]) : "memory");
  else if constexpr (kRank == 3)
    asm volatile(TMA_LOAD(3) ".multicast::cluster [%0], [%1, {%4, %5, %6}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "h"(ranks), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
  else
    asm volatile(TMA_LOAD(5) ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(barrier), "h"(ranks), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                 "r"(at[4]) : "memory");
}

__device__ inline void bulk_load(SmemAddr to, const void* from, int bytes, SmemAddr barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

__device__ inline void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

template <int kRank>
__device__ inline void tma_store(const TensorMap& map, TmaCoord<kRank> box, SmemAddr from) {
  const int* at = box.at;
  if constexpr (kRank == 2)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 ::"l"(&map), "r"(from), "r"(at[0]), "r"(at[1]) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
                 ::"l"(&map), "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
}

// Closes a group of this thread's TMA stores. The group may be empty.
__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups of stores are still reading shared memory.
template <int kPending>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// TMA and wgmma see a thread's ordinary shared-memory stores only after this.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- cp.async, for data that is too small or too irregular for TMA

__device__ inline void cp_async(SmemAddr to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Keeps the barrier's phase from completing until this thread's copies have landed. It is not one of the
// arrivals that the barrier was initialised to expect.
__device__ inline void cp_async_track(SmemAddr barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Shared memory

// Stores 8x8 matrices of 16-bit elements, one a register. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose>
__device__ inline void stmatrix(SmemAddr row, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (kTranspose)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

template <bool kTranspose>
__device__ inline void stmatrix(SmemAddr row, u32 a, u32 b) {
  if constexpr (kTranspose)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(row), "r"(a), "r"(b) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(a), "r"(b) : "memory");
}

template <bool kTranspose>
__device__ inline void stmatrix(SmemAddr row, u32 a) {
  if constexpr (kTranspose)
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(a) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(row), "r"(a) : "memory");
}

// Loads four such matrices.
__device__ inline void ldmatrix(u32* m, SmemAddr row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

// Stores 16 bytes in another CTA's shared memory, and counts them on an mbarrier there.
__device__ inline void st_async(SmemAddr to, const u32* words, SmemAddr barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier) : "memory");
}

__device__ inline void load_shared(u32* words, SmemAddr from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}

__device__ inline void store_shared(SmemAddr to, const u32* words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

__device__ inline float load_shared_float(SmemAddr from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

__device__ inline float2 load_shared_float2(SmemAddr from) {
  float2 two;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(two.x), "=f"(two.y) : "r"(from) : "memory");
  return two;
}

__device__ inline u32 load_shared_u32(SmemAddr from) {
  u32 value;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  return value;
}

__device__ inline u32 load_shared_u16(SmemAddr from) {
  u32 value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  return value;
}

// ---- Global memory

__device__ inline void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// Adds to memory in L2, without waiting for the old value.
__device__ inline void red_add(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

__device__ inline void red_add(float2* to, float2 two) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(two.x), "f"(two.y) : "memory");
}

// ---- The special function unit. Each result is within two units of its last place.

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Pairs of bf16, or with kFp16 of fp16

template <bool kFp16 = false>
__device__ inline u32 mul_pairs(u32 a, u32 b) {
  if constexpr (kFp16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <bool kFp16>
__device__ inline u32 sub_pairs(u32 a, u32 b) {
  if constexpr (kFp16) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#define MMA_SYNC(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]))

// d += x * y in one warp: 16 rows by 8 columns by 16 of K. `d` and `x` are laid out as a warp's share of a wgmma's.
template <bool kFp16>
__device__ inline void mma_sync(float* d, const u32* x, const u32* y) {
  if constexpr (kFp16) MMA_SYNC("f16"); else MMA_SYNC("bf16");
}

// One half of a pair, in both halves. The instruction that uses it selects the half at no cost.
__device__ inline u32 both(u32 pair, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}

// (a & mask) | b. With two constants the compiler would take two instructions for it.
__device__ inline u32 and_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Converts two E4M3 values to bf16. It goes through fp16, the only type that the hardware converts them to.
__device__ inline u32 fp8x2_to_bf16x2(unsigned short two) {
  u32 pair;
  asm("{ .reg .b32 both; .reg .f16 low, high; .reg .f32 x, y;\n"
      "cvt.rn.f16x2.e4m3x2 both, %1; mov.b32 {low, high}, both;\n"
      "cvt.f32.f16 x, low; cvt.f32.f16 y, high; cvt.rn.bf16x2.f32 %0, y, x; }" : "=r"(pair) : "h"(two));
  return pair;
}
