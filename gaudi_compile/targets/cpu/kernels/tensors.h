// What the ops share: argument checks, untyped views of tensors and scheduling.
#pragma once

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <atomic>
#include <optional>

#include "simd.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "at::parallel_for would run on one thread: compile with -fopenmp"
#endif

namespace gaudi_cpu {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A call with fewer multiply-adds than this stays on the calling thread.
constexpr int64_t kParallelWork = 1 << 15;

inline bool given(const OptionalTensor& t) { return t.has_value() && t->defined(); }

inline void check_float(const Tensor& t, const char* name) {
  TORCH_CHECK(t.scalar_type() == at::kFloat || t.scalar_type() == at::kBFloat16, name,
              " must be float32 or bfloat16, got ", t.scalar_type());
}

inline void check_shape(const Tensor& t, at::IntArrayRef shape, const char* name) {
  TORCH_CHECK(t.sizes() == shape, name, " must have shape ", shape, ", got ", t.sizes());
}

inline Dtype dtype_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case at::kFloat: return Dtype::fp32;
    case at::kBFloat16: return Dtype::bf16;
    case at::kFloat8_e4m3fn: return Dtype::fp8;
    case at::kBool: return Dtype::boolean;
    default: TORCH_CHECK(false, "unsupported dtype ", t.scalar_type());
  }
}

inline const char* bytes_of(const Tensor& t) {
  return static_cast<const char*>(t.const_data_ptr());
}

// Allocates without a trip through the dispatcher.
inline Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::detail::empty_cpu(shape, dtype);
}

// The last two axes of t.
inline Matrix matrix_of(const Tensor& t, const char* name) {
  const at::ScalarType type = t.scalar_type();
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kFloat8_e4m3fn, name,
              " must be float32, bfloat16 or float8_e4m3fn, got ", type);
  const int64_t n = t.size(-2), k = t.size(-1);
  const bool transposed = t.stride(-1) != 1 && k != 1 && t.numel() > 0;
  TORCH_CHECK(!transposed || t.stride(-2) == 1 || n == 1, name,
              " must be row-contiguous or a transposed view, got strides ", t.strides());
  return {bytes_of(t), dtype_of(t), n, k, t.stride(transposed ? -1 : -2), transposed};
}

// The last axis of an fp32 or bf16 tensor, with any stride. False if the tensor is absent.
struct Values {
  const char* data = nullptr;
  Dtype dtype = Dtype::fp32;
  int64_t stride = 0;

  Values() = default;
  explicit Values(const Tensor& t)
      : data(bytes_of(t)), dtype(dtype_of(t)), stride(t.dim() > 0 ? t.stride(-1) : 0) {}
  explicit operator bool() const { return data != nullptr; }

  // The same view, `elements` further into the storage.
  Values offset(int64_t elements) const {
    Values moved = *this;
    if (data) moved.data += elements * size_of(dtype);
    return moved;
  }

  float operator[](int64_t i) const {
    if (dtype == Dtype::fp32) return reinterpret_cast<const float*>(data)[i * stride];
    return reinterpret_cast<const at::BFloat16*>(data)[i * stride];
  }

  // One vector from entry i on. Entries from `end` on are not read.
  INLINE Vec vector(int64_t i, int64_t end) const {
    if (stride == 0) return splat((*this)[0]);
    if (dtype == Dtype::fp32) {
      return load(reinterpret_cast<const float*>(data) + i * stride, end - i, stride);
    }
    return load(reinterpret_cast<const Bf16*>(data) + i * stride, end - i, stride);
  }

  void widen(float* to, int64_t count) const {
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, vector(i, count), count - i);
  }

  // Widens to round8(value * (1 / scale), limit).
  void quantize(float* to, int64_t count, float scale, float limit) const {
    const Values from = *this;
    const float inverse = 1.f / scale;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(to + i, round8(from.vector(i, count) * inverse, limit), count - i);
    }
  }
};

inline void check_fp32(const Tensor& t, const char* name) {
  TORCH_CHECK(t.scalar_type() == at::kFloat, name, " must be float32, got ", t.scalar_type());
}

inline void check_limit(double limit, const char* name) {
  TORCH_CHECK(limit == 240 || limit == 448, name, " must be 240 or 448, got ", limit);
}

// How the rows of an activation x are rounded to fp8. False if they are not.
class RowScales {
 public:
  RowScales(const Tensor& x, const OptionalTensor& scale, double limit, const char* name,
            const char* limit_name)
      : limit(limit) {
    if (!given(scale)) return;
    check_fp32(*scale, name);
    check_limit(limit, limit_name);
    if (scale->dim() > 0) {
      at::DimVector shape(x.sizes());
      shape.back() = 1;
      check_shape(*scale, shape, name);
      stride_ = 1;
    }
    dense_ = scale->contiguous();
    data_ = dense_.const_data_ptr<float>();
  }

  explicit operator bool() const { return data_ != nullptr; }
  float operator[](int64_t row) const { return data_ ? data_[row * stride_] : 1.f; }

  const float limit;

 private:
  Tensor dense_;
  const float* data_ = nullptr;
  int64_t stride_ = 0;
};

// An optional scale and bias for each row of a weight. `x_scale` is that of the row of x.
struct Affine {
  Values scale, bias;

  INLINE Vec operator()(Vec sums, int64_t i, int64_t end, float x_scale) const {
    if (scale) sums *= scale.vector(i, end);
    sums *= x_scale;
    return bias ? sums + bias.vector(i, end) : sums;
  }
};

// A contiguous fp32 or bf16 result.
struct Output {
  void* data;
  Dtype dtype;

  explicit Output(const Tensor& t) : data(t.mutable_data_ptr()), dtype(dtype_of(t)) {}

  // Writes at most `count` entries from entry i on.
  INLINE void put(int64_t i, Vec v, int64_t count) const {
    if (dtype == Dtype::fp32) return store(static_cast<float*>(data) + i, v, count);
    store(static_cast<Bf16*>(data) + i, v, count);
  }
};

inline int64_t threads_for(int64_t work) {
  return work < kParallelWork || at::in_parallel_region() ? 1 : at::get_num_threads();
}

// Runs f(0) to f(count - 1) in one parallel region. A thread takes the next task when it is free.
template <class F>
void run_tasks(int64_t count, int64_t threads, const F& f) {
  std::atomic<int64_t> next{0};
  at::parallel_for(0, std::min(count, threads), 1, [&](int64_t, int64_t) {
    for (int64_t task = next++; task < count; task = next++) f(task);
  });
}

}  // namespace gaudi_cpu
