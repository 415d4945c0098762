// The single-threaded matrix product behind every op. It has three forms:
//   few rows, row-contiguous weight: dot products along k, the weight read in place
//   few rows, transposed weight:     outer products along n, the weight read in place
//   many rows:                       outer products on blocks widened into a per-thread buffer
#include "simd.h"

namespace gaudi_cpu {
namespace {

// Tile sizes, chosen so that the sums and one step's operands fill the vector registers.
constexpr int kDotRows = kRegisters / 4;       // rows of x, against two or three weight rows
constexpr int kOuterRows = 6;                  // rows of x, against one panel
constexpr int kPanelVectors = kRegisters / 8;  // width of a panel
constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kColumnBlock % kPanel == 0);

constexpr int64_t kPrefetchBytes = 1024;  // least lead of the prefetches, per weight stream
constexpr int64_t kNearBytes = 256;       // on AMD, a longer lead slows one pass over dense rows
constexpr int64_t kSweepBytes = 8192;     // least of a transposed weight read between stores
constexpr int64_t kPackDepth = 768;       // most of k in a packed block, which should stay in L2

// The activations and results of a product.
struct Rows {
  const float* x;
  int64_t ldx;
  float* out;
  int64_t ldo;
  bool accumulate;
  const float* bias = nullptr;  // outer products start from it, unless they accumulate

  // The same product from row m, column n and depth k onwards.
  Rows from(int64_t m, int64_t n, int64_t k = 0) const {
    return {x + m * ldx + k, ldx, out + m * ldo + n, ldo, accumulate || k > 0, bias ? bias + n : bias};
  }
};

// Addresses to prefetch while computing. They may lie outside the weight: prefetches never fault.
struct Lookahead {
  uintptr_t address;
  int64_t step;
};

template <int Locality>
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

// Calls f with `count`, which is in 1..Max, as a compile-time constant.
template <int Max, class F>
INLINE void with_constant(int64_t count, F f) {
  if (count == Max) {
    f(std::integral_constant<int, Max>{});
  } else if constexpr (Max > 1) {
    with_constant<Max - 1>(count, f);
  }
}

// Calls f(first row, constant row count) on as few tiles as cover m rows, none of them tiny.
template <int Max, class F>
INLINE void for_row_tiles(int64_t m, F f) {
  for (int64_t row = 0; row < m;) {
    const int64_t left = m - row;
    const int64_t count = left >= 2 * Max ? Max : left > Max ? (left + 1) / 2 : left;
    with_constant<Max>(count, [&](auto rows) { f(row, rows); });
    row += count;
  }
}

// Dot products

// Lanes 0 to 3 of the result are the sums of a, b, c and d.
INLINE Vec sums_of(Vec a, Vec b, Vec c, Vec d) {
  exchange<2>(a, c);
  exchange<2>(b, d);
  a += c;
  b += d;
  exchange<1>(a, b);
  return fold<4>(a + b, add);
}

// Ties v to a register here. Without it the compiler repeats loads in each multiply that uses
// them, and moves sums from register to register until some spill.
INLINE void pin([[maybe_unused]] Vec& v) {
#ifdef __AVX2__
  asm volatile("" : "+v"(v));
#endif
}

template <int M, int N, class T>
INLINE void dot_step(Vec (&sums)[M][4], const float* x, int64_t ldx, const T* w, int64_t ldw) {
  Vec weights[N];
  UNROLL for (int j = 0; j < N; ++j) weights[j] = load(w + j * ldw);
  UNROLL for (int i = 0; i < M; ++i) {
    Vec value = load(x + i * ldx);
    pin(value);
    UNROLL for (int j = 0; j < N; ++j) sums[i][j] += value * weights[j];
    pin(value);
  }
}

// M rows of x against N weight rows that are `gap` rows apart. k is a multiple of kLanes.
template <int M, int N, class T>
__attribute__((noinline)) void dot_tile(const Rows& r, const T* w, int64_t ld, int64_t gap,
                                        int64_t k, Lookahead ahead) {
  constexpr int kLine = kCacheLine / sizeof(T);
  const int64_t ldx = r.ldx, ldw = ld * gap;
  const float *x = r.x, *end = x + k;
  Vec sums[M][4] = {};
  for (; end - x >= kLine; ahead.address += ahead.step) {
    UNROLL for (int j = 0; j < N; ++j) prefetch<3>(ahead.address + j * ldw * sizeof(T));
    UNROLL for (int i = 0; i < kLine; i += kLanes, x += kLanes, w += kLanes) {
      dot_step<M, N>(sums, x, ldx, w, ldw);
    }
  }
  for (; x < end; x += kLanes, w += kLanes) dot_step<M, N>(sums, x, ldx, w, ldw);
  UNROLL for (int i = 0; i < M; ++i) {
    const Vec total = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]) * kLoadFactor<T>;
    float* out = r.out + i * r.ldo;
    UNROLL for (int j = 0; j < N; ++j) {
      out[j * gap] = r.accumulate ? out[j * gap] + total[j] : total[j];
    }
  }
}

// Reads the weight as N long sequential streams, which suits the hardware prefetcher better than
// N adjacent short rows. Each pass over a row prefetches its share of a later one, so that memory
// stays busy when several tiles of x use the same weights.
template <int MaxRows, int N, class T>
void stream_dots(const Rows& r, int64_t m, const T* w, int64_t n, int64_t k, int64_t ld) {
  const int64_t gap = n / N, bytes = k * sizeof(T), passes = ceil_div(m, MaxRows);
  const bool is_near = passes == 1 && ld == k && is_amd();
  const int64_t lead = is_near ? kNearBytes : ceil_div(kPrefetchBytes, bytes) * ld * sizeof(T);
  const int64_t step = ceil_div(kCacheLine, passes), share = bytes / passes;
  for (int64_t j = 0; j < gap; ++j) {
    Lookahead ahead{reinterpret_cast<uintptr_t>(w + j * ld) + lead, step};
    for_row_tiles<MaxRows>(m, [&](int64_t row, auto rows) {
      dot_tile<rows(), N>(r.from(row, j), w + j * ld, ld, gap, k, ahead);
      ahead.address += share;
    });
  }
  if constexpr (N > 1) {
    const int64_t done = gap * N;
    if (done < n) stream_dots<kDotRows, 1>(r.from(0, done), m, w + done * ld, n - done, k, ld);
  }
}

template <class T>
void dots(const Rows& r, int64_t m, const T* w, int64_t n, int64_t k, int64_t ld) {
  const int64_t whole = k / kLanes * kLanes;
  if (whole > 0 && m <= kDotRows / 2) {
    stream_dots<kDotRows / 2, 4>(r, m, w, n, whole, ld);
  } else if (whole > 0) {
    // Widening fp8 takes a register of its own.
    constexpr int kWeightRows = kRegisters == 16 && sizeof(T) == 1 ? 2 : 3;
    stream_dots<kDotRows, kWeightRows>(r, m, w, n, whole, ld);
  }
  for (int64_t i = 0; i < m && whole < k; ++i) {
    const Rows tail = r.from(i, 0, whole);
    const Vec x = load(tail.x, k - whole);
    for (int64_t j = 0; j < n; ++j) {
      const float sum = sum_of(x * load(w + j * ld + whole, k - whole)) * kLoadFactor<T>;
      tail.out[j] = tail.accumulate ? tail.out[j] + sum : sum;
    }
  }
}

// Outer products

// M rows of x against a panel: k >= 1 runs of kPanel weights, `ld` apart.
// Each step prefetches `Lines` cache lines into L2.
template <int M, int Lines, class T>
__attribute__((noinline)) void outer_tile(const Rows& r, const T* w, int64_t ld, int64_t k,
                                          Lookahead ahead) {
  const int64_t ldx = r.ldx;
  const float *x = r.x, *end = x + k;
  Vec sums[M][kPanelVectors] = {};
  do {
    UNROLL for (int i = 0; i < Lines; ++i) prefetch<2>(ahead.address + i * kCacheLine);
    Vec weights[kPanelVectors];
    UNROLL for (int j = 0; j < kPanelVectors; ++j) weights[j] = load(w + j * kLanes);
    UNROLL for (int i = 0; i < M; ++i) {
      const Vec value = splat(x[i * ldx]);
      UNROLL for (int j = 0; j < kPanelVectors; ++j) sums[i][j] += value * weights[j];
    }
    w += ld;
    ahead.address += ahead.step;
  } while (++x < end);
  const Rows to = r;
  UNROLL for (int i = 0; i < M; ++i) {
    UNROLL for (int j = 0; j < kPanelVectors; ++j) {
      float* out = to.out + i * to.ldo + j * kLanes;
      const Vec sum = sums[i][j] * kLoadFactor<T>;
      const float* start = to.accumulate ? out : to.bias ? to.bias + j * kLanes : nullptr;
      store(out, start ? load(start) + sum : sum);
    }
  }
}

// Sweeps across a few stored rows of a transposed weight at a time, prefetching the next few.
// n is a multiple of kPanel.
template <class T>
void stream_outers(const Rows& r, int64_t m, const T* w, int64_t n, int64_t k, int64_t ld) {
  constexpr int kLines = ceil_div(kPanel * sizeof(T), kCacheLine);
  const int64_t bytes = ld * sizeof(T);
  const int64_t depth = std::clamp<int64_t>(kSweepBytes / (n * sizeof(T)), m <= 2 ? 8 : 16, 64);
  for (int64_t d = 0; d < k; d += depth) {
    for (int64_t j = 0; j < n; j += kPanel) {
      const T* panel = w + d * ld + j;
      const Lookahead ahead{reinterpret_cast<uintptr_t>(panel) + depth * bytes, bytes};
      for_row_tiles<kOuterRows>(m, [&](int64_t row, auto rows) {
        outer_tile<rows(), kLines>(r.from(row, j, d), panel, ld, std::min(depth, k - d), ahead);
      });
    }
  }
}

template <int Width = kLanes / 2>
INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & Width)) exchange<Width>(square[i], square[i + Width]);
  }
  if constexpr (Width > 1) transpose<Width / 2>(square);
}

// Widens w[n, k] into panels of shape [k rounded up to kLanes, kPanel], padded with zeros.
template <class T>
void pack(const T* w, int64_t n, int64_t k, int64_t ld, bool transposed, float* panels) {
  const int64_t width = round_up(n, kPanel), depth = round_up(k, kLanes);
  const auto column = [&](int64_t j) { return panels + j / kPanel * kPanel * depth + j % kPanel; };
  if (transposed) {
    for (int64_t d = 0; d < k; ++d) {
      for (int64_t j = 0; j < width; j += kLanes) {
        const Vec values = j < n ? load(w + d * ld + j, n - j) : Vec{};
        store(column(j) + d * kPanel, values * kLoadFactor<T>);
      }
    }
    return;
  }
  for (int64_t j = 0; j < width; j += kLanes) {
    for (int64_t d = 0; d < k; d += kLanes) {
      const auto put = [&](auto row) __attribute__((always_inline)) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = row(i) * kLoadFactor<T>;
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(column(j) + (d + i) * kPanel, square[i]);
      };
      if (j + kLanes <= n && d + kLanes <= k) {
        put([&](int i) { return load(w + (j + i) * ld + d); });
      } else {
        put([&](int i) { return j + i < n ? gather(w + (j + i) * ld + d, k - d, 1) : Vec{}; });
      }
    }
  }
}

template <class T>
void packed_outers(const Rows& r, int64_t m, const T* w, int64_t n, int64_t k, int64_t ld,
                   bool transposed) {
  thread_local Scratch scratch;
  float* panels = scratch.get(kColumnBlock * kPackDepth);
  const int64_t max_depth = round_up(ceil_div(k, ceil_div(k, kPackDepth)), kLanes);
  const int64_t n_stride = transposed ? 1 : ld, k_stride = transposed ? ld : 1;
  // A dense weight's next block follows this one, and is fetched a little at each step.
  const int64_t tiles = ceil_div(m, kOuterRows) * (kColumnBlock / kPanel);
  const int64_t step = std::min<int64_t>(ceil_div(kColumnBlock * sizeof(T), tiles), kCacheLine);
  const bool dense = !transposed && ld == k;
  for (int64_t j = 0; j < n; j += kColumnBlock) {
    const int64_t width = std::min(kColumnBlock, n - j);
    Lookahead ahead{reinterpret_cast<uintptr_t>(panels), 0};
    if (dense) ahead = {reinterpret_cast<uintptr_t>(w + (j + width) * ld), step};
    for (int64_t d = 0; d < k; d += max_depth) {
      const int64_t depth = std::min(max_depth, k - d);
      pack(w + j * n_stride + d * k_stride, width, depth, ld, transposed, panels);
      for_row_tiles<kOuterRows>(m, [&](int64_t row, auto rows) {
        for (int64_t p = 0; p < width; p += kPanel) {
          const float* panel = panels + p * round_up(depth, kLanes);
          outer_tile<rows(), 1>(r.from(row, j + p, d), panel, kPanel, depth, ahead);
          ahead.address += depth * ahead.step;
        }
      });
    }
  }
}

template <class T>
void multiply(const Rows& r, int64_t m, const Matrix& w) {
  const T* data = reinterpret_cast<const T*>(w.data);
  if (m > kFewRows) return packed_outers(r, m, data, w.n, w.k, w.ld, w.transposed);
  if (!w.transposed) return dots(r, m, data, w.n, w.k, w.ld);
  const int64_t whole = w.n / kPanel * kPanel;
  if (whole > 0) stream_outers(r, m, data, whole, w.k, w.ld);
  if (whole < w.n) packed_outers(r.from(0, whole), m, data + whole, w.n - whole, w.k, w.ld, true);
}

}  // namespace

void matmul(const float* x, int64_t ldx, int64_t m, const Matrix& w, float* out, int64_t ldo,
            bool accumulate, const float* bias) {
  if (m == 0 || w.n == 0) return;
  if (w.k == 0) {
    for (int64_t i = 0; i < m && !accumulate; ++i) std::fill_n(out + i * ldo, w.n, 0.f);
    return;
  }
  const Rows r{x, ldx, out, ldo, accumulate, bias};
  if (w.dtype == Dtype::fp32) return multiply<float>(r, m, w);
  if (w.dtype == Dtype::bf16) return multiply<Bf16>(r, m, w);
#ifdef HAS_TINY_FP8
  if (m <= kFewRows && !w.transposed && multiplies_subnormals()) {
    thread_local Scratch scratch;
    const int64_t ld = round_up(w.k, kLanes);
    float* lifted = scratch.get(m * ld);
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t d = 0; d < w.k; d += kLanes) {
        store(lifted + i * ld + d, load(x + i * ldx + d, w.k - d) * kTinyLift);
      }
    }
    const auto* codes = reinterpret_cast<const TinyFp8*>(w.data);
    return dots({lifted, ld, out, ldo, accumulate}, m, codes, w.n, w.k, w.ld);
  }
#endif
  multiply<Fp8>(r, m, w);
}

}  // namespace gaudi_cpu
