// fp32 GEMM on one core: cache tiles, packed panels, and a micro-tile held in vector registers.
//
// A TILE_K x TILE_N tile of B is packed once and stays in the outer cache. A TILE_M x TILE_K tile of A
// stays in L2. One MICRO_N-wide panel of B stays in L1 while the panels of A stream past it.
//
// The instance defines TILE_M, TILE_N, TILE_K, MICRO_M, MICRO_N and PACK_A.
#include <stddef.h>

#if defined(__AVX512F__) && MICRO_N % 16 == 0
#define LANES 16
#elif defined(__AVX__) && MICRO_N % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif
#define VECTORS (MICRO_N / LANES)
#define UNROLLED _Pragma("GCC unroll 32")

typedef ptrdiff_t idx;
// The compiler maps this to SSE, AVX or NEON. A row of C may start at any float.
typedef float vec __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

// Element (line, k) is at data[line * line_stride + k * k_stride]. A line is a row of A or a column of B.
typedef struct {
  const float* data;
  idx line_stride, k_stride;
} matrix;

typedef struct {
  matrix a, b;
  float* c;
  idx m, n, k;
  float* workspace;  // (TILE_M + TILE_N) * TILE_K floats.
} arguments;

static inline idx min(idx a, idx b) { return a < b ? a : b; }

static inline matrix from(matrix x, idx line, idx k) {
  x.data += line * x.line_stride + k * x.k_stride;
  return x;
}

// Lays `lines` lines out as panels of `width`, each k by k, so that the micro-kernel reads straight on.
// The last panel is padded with zeros.
static inline void pack(float* restrict to, matrix x, idx lines, idx depth, const int width) {
  for (idx first = 0; first < lines; first += width) {
    const idx filled = min(width, lines - first);
    const float* restrict panel = from(x, first, 0).data;
    for (idx k = 0; k < depth; ++k, to += width, panel += x.k_stride) {
      if (filled == width) {
        UNROLLED for (int i = 0; i < width; ++i) to[i] = panel[i * x.line_stride];
      } else {
        for (int i = 0; i < width; ++i) to[i] = i < filled ? panel[i * x.line_stride] : 0;
      }
    }
  }
}

// c = a * b, or c += a * b, on a whole micro-tile.
static inline void micro_kernel(matrix a, const float* restrict b, idx depth, float* restrict c, idx c_stride,
                                int accumulate) {
  vec sum[MICRO_M][VECTORS];
  UNROLLED for (int i = 0; i < MICRO_M; ++i) {
    __builtin_prefetch(c + i * c_stride, 1);
    UNROLLED for (int j = 0; j < VECTORS; ++j) sum[i][j] = (vec){0};
  }
  for (idx k = 0; k < depth; ++k, b += MICRO_N, a.data += a.k_stride) {
    UNROLLED for (int i = 0; i < MICRO_M; ++i) {
      const float scalar = a.data[i * a.line_stride];
      UNROLLED for (int j = 0; j < VECTORS; ++j) sum[i][j] += scalar * ((const vec*)b)[j];
    }
  }
  UNROLLED for (int i = 0; i < MICRO_M; ++i) {
    vec* row = (vec*)(c + i * c_stride);
    UNROLLED for (int j = 0; j < VECTORS; ++j) {
      if (accumulate) sum[i][j] += row[j];
      row[j] = sum[i][j];
    }
  }
}

// A micro-tile that overhangs C is computed aside.
static void edge_kernel(matrix a, const float* b, idx depth, float* c, idx c_stride, int accumulate, idx rows,
                        idx cols) {
  float whole[MICRO_M * MICRO_N];
  micro_kernel(a, b, depth, whole, MICRO_N, 0);
  for (idx i = 0; i < rows; ++i)
    for (idx j = 0; j < cols; ++j)
      c[i * c_stride + j] = whole[i * MICRO_N + j] + (accumulate ? c[i * c_stride + j] : 0);
}

static void multiply_tile(matrix a, float* packed_a, const float* packed_b, idx rows, idx cols, idx depth,
                          float* c, idx c_stride, int accumulate) {
  // Without PACK_A, whole panels are read where they lie. A partial one still needs its padding.
  const idx in_place = PACK_A ? 0 : rows - rows % MICRO_M;
  pack(packed_a + in_place * depth, from(a, in_place, 0), rows - in_place, depth, MICRO_M);

  for (idx j = 0; j < cols; j += MICRO_N) {
    for (idx i = 0; i < rows; i += MICRO_M) {
      const matrix panel = i < in_place ? from(a, i, 0) : (matrix){packed_a + i * depth, 1, MICRO_M};
      float* corner = c + i * c_stride + j;
      if (i + MICRO_M <= rows && j + MICRO_N <= cols)
        micro_kernel(panel, packed_b + j * depth, depth, corner, c_stride, accumulate);
      else
        edge_kernel(panel, packed_b + j * depth, depth, corner, c_stride, accumulate, min(MICRO_M, rows - i),
                    min(MICRO_N, cols - j));
    }
  }
}

void gemm(const arguments* p) {
  float* packed_b = p->workspace;
  float* packed_a = packed_b + TILE_N * TILE_K;
  for (idx j = 0; j < p->n; j += TILE_N) {
    const idx cols = min(TILE_N, p->n - j);
    for (idx k = 0; k < p->k; k += TILE_K) {
      const idx depth = min(TILE_K, p->k - k);
      pack(packed_b, from(p->b, j, k), cols, depth, MICRO_N);
      for (idx i = 0; i < p->m; i += TILE_M)
        multiply_tile(from(p->a, i, k), packed_a, packed_b, min(TILE_M, p->m - i), cols, depth,
                      p->c + i * p->n + j, p->n, k > 0);
    }
  }
}
