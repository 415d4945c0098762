// Vectors of floats, widening loads and the matrix product that every op is built on.
// Arithmetic uses the GCC/Clang vector extension, so only the loads and stores are x86-specific.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace gaudi_cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bits16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bits8 = uint8_t __attribute__((vector_size(kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

enum class Bf16 : uint16_t {};
enum class Fp8 : uint8_t {};  // e4m3fn
enum class TinyFp8 : uint8_t {};  // the same bytes, loaded in the second way below
enum class Dtype { fp32, bf16, fp8, boolean };

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::fp32 ? 4 : dtype == Dtype::bf16 ? 2 : 1;
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

#ifdef __x86_64__
inline bool is_amd() { return __builtin_cpu_is("amd"); }
#else
inline bool is_amd() { return false; }
#endif

// Loads and stores

template <class V>
INLINE V read(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* p) { return read<Vec>(p); }

INLINE Vec load(const Bf16* p) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_cvtepu16_epi32(read<__m256i>(p))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(read<__m128i>(p))) << 16);
#else
  return Vec(__builtin_convertvector(read<Bits16>(p), Bits) << 16);
#endif
}

// What a loaded value must be multiplied by. Kernels apply it once, to the finished sum.
template <class T>
constexpr float kLoadFactor = std::is_same_v<T, Fp8> ? 256.f : 1.f;

// An e4m3 code moved into the fields of an fp16 is its value / 256, subnormals included.
// The two NaN codes read as +-480.
INLINE Vec load(const Fp8* p) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i((Bits16(_mm256_cvtepi8_epi16(read<__m128i>(p))) << 7) & 0xBF80));
#elif defined(__AVX2__)
  const __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
  return _mm256_cvtph_ps(__m128i((Bits16(codes) << 7) & 0xBF80));
#else
  const Bits code = __builtin_convertvector(read<Bits8>(p), Bits), magnitude = code & 0x7F;
  const Vec normal = Vec((magnitude << 20) + (112 << 23));
  const Vec subnormal = __builtin_convertvector(Ints(magnitude), Vec) * 0x1p-17f;
  return Vec(Bits(Ints(magnitude) < 8 ? subnormal : normal) | (code >> 7 << 31));
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
#define HAS_TINY_FP8
// Moved into the fields of an fp32, a code is its value * 2^-120. That takes fewer instructions,
// but the subnormal codes stay subnormal. The other factor must come multiplied by kTinyLift.
constexpr float kTinyLift = 0x1p64f;
template <>
inline constexpr float kLoadFactor<TinyFp8> = 0x1p56f;

INLINE Vec load(const TinyFp8* p) {
  const __m128i codes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p));
  return Vec((Bits(_mm256_cvtepi8_epi32(codes)) << 20) & 0x87F00000);
}

// AMD's cores multiply subnormals at full speed, unless they are set to read them as zero.
inline bool multiplies_subnormals() {
  constexpr unsigned kDenormalsAreZero = 0x40;
  return is_amd() && !(_mm_getcsr() & kDenormalsAreZero);
}
#endif

// 1 where true, 0 where false.
INLINE Vec load(const bool* p) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read<__m128i>(p)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p));
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
#else
  return __builtin_convertvector(read<Bits8>(p), Vec);
#endif
}

template <class T>
__attribute__((noinline)) Vec gather(const T* p, int64_t count, int64_t stride) {
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) lanes[i] = p[i * stride];
  return load(lanes);
}

// Reads at most `count` elements. The other lanes are zero.
template <class T>
INLINE Vec load(const T* p, int64_t count, int64_t stride = 1) {
  if (count >= kLanes && stride == 1) [[likely]] return load(p);
  return gather(p, count, stride);
}

INLINE void store(float* p, Vec v) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  *reinterpret_cast<Unaligned*>(p) = v;
}

// Rounds to nearest, ties to even.
INLINE void store(Bf16* p, Vec v) {
  const Bits rounded = (Bits(v) + 0x7FFF + ((Bits(v) >> 16) & 1)) >> 16;
  const Bits16 narrow = __builtin_convertvector(v == v ? rounded : Bits{} + 0x7FC0, Bits16);
  std::memcpy(p, &narrow, sizeof narrow);
}

// Writes at most `count` elements.
template <class T>
INLINE void store(T* p, Vec v, int64_t count) {
  if (count >= kLanes) [[likely]] return store(p, v);
  T lanes[kLanes];
  store(lanes, v);
  std::memcpy(p, lanes, count * sizeof(T));
}

// Shuffles and reductions

// Lane i of the result is lane index(i) of the concatenation of a and b.
template <class Index, int... I>
INLINE Vec shuffle(Vec a, Vec b, Index, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index{}(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Index{}(I)...});
#endif
}

// Swaps the odd groups of Width lanes in a with the even groups in b: one step of a transpose.
template <int Width>
INLINE void exchange(Vec& a, Vec& b) {
  const Vec even = shuffle(a, b, [](int i) { return i & Width ? kLanes + i - Width : i; }, Lanes{});
  b = shuffle(a, b, [](int i) { return i & Width ? kLanes + i : i + Width; }, Lanes{});
  a = even;
}

// Combines the lanes whose indices differ by a multiple of Last.
template <int Last = 1, int Width = kLanes / 2, class Op>
INLINE Vec fold(Vec v, Op op) {
  if constexpr (Width < Last) {
    return v;
  } else {
    const Vec other = shuffle(v, v, [](int i) { return i ^ Width; }, Lanes{});
    return fold<Last, Width / 2>(op(v, other), op);
  }
}

// Both return a when it is NaN.
INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }
INLINE Vec add(Vec a, Vec b) { return a + b; }
INLINE float sum_of(Vec v) { return fold(v, add)[0]; }
INLINE float max_of(Vec v) { return fold(v, max)[0]; }

template <int... I>
constexpr Ints indices(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
constexpr Ints kLaneIndex = indices(Lanes{});

// Elementary functions, good to a few units in the last place

template <class... Rest>
INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return polynomial(x, rest...) * x + constant;
  }
}

// Exactly 0 below -87, so that no subnormal comes out, and saturating above 88.
INLINE Vec exp(Vec x) {
  constexpr float kRound = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  const Vec clamped = min(max(x, splat(-87.f)), splat(88.f));
  const Vec shifted = clamped * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  const Vec y = polynomial(r, 1.f, 1.f, 0.49999994f, 0.16666521f, 0.04166839f, 0.00836871f,
                           0.00138146f);
  return x < -87.f ? Vec{} : y * Vec(Bits(shifted) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

INLINE Vec tanh(Vec x) {
  const Vec series = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return x * x < 0.09f ? series : 2.f * sigmoid(2.f * x) - 1.f;
}

// Rounding to fp8

INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7FFFFFFF); }

// y clamped to +-limit and rounded to the nearest e4m3 value, ties to even. NaN stays NaN.
INLINE Vec round8(Vec y, float limit) {
  const Vec magnitude = min(abs(y), splat(limit));
  // The last place of `shift` is e4m3's spacing at this magnitude, so the addition rounds to it.
  const Vec shift = max(Vec(Bits(magnitude) & 0x7F800000), splat(0x1p-6f)) * 0x1p20f;
  return Vec(Bits(magnitude + shift - shift) | (Bits(y) & 0x80000000));
}

// Memory

// A 64-byte aligned buffer that only grows, meant to be thread_local.
class Scratch {
 public:
  float* get(int64_t floats) {
    const size_t lines = ceil_div(floats * sizeof(float), kCacheLine) + 1;
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    float values[kCacheLine / sizeof(float)];
  };
  std::vector<Line> lines_;
};

// The matrix product

// Up to this many rows of x, weights are streamed in place. Beyond it they are packed.
constexpr int64_t kFewRows = 16;
// Weights are packed this many at a time, and results are padded to a multiple of it.
constexpr int64_t kColumnBlock = 64;
// Callers pass at most this many rows of x at once, which bounds their buffers.
constexpr int64_t kMaxRows = 576;

// A weight of logical shape [n, k]. Element (i, j) is at i * ld + j, or i + j * ld if transposed.
struct Matrix {
  const char* data;
  Dtype dtype;
  int64_t n, k, ld;
  bool transposed;

  Matrix rows(int64_t begin, int64_t count) const {
    return {data + begin * (transposed ? 1 : ld) * size_of(dtype), dtype, count, k, ld, transposed};
  }
  Matrix t() const { return {data, dtype, k, n, ld, !transposed}; }
};

// out[m, w.n] = x[m, w.k] @ w.T on the calling thread, added to out if `accumulate`.
// Each row of out must have room for w.n rounded up to kColumnBlock; the excess is unspecified.
// A `bias` for each column needs more than kFewRows rows, and some depth.
void matmul(const float* x, int64_t ldx, int64_t m, const Matrix& w, float* out, int64_t ldo,
            bool accumulate = false, const float* bias = nullptr);

}  // namespace gaudi_cpu
