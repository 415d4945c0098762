// gaudi_cpu::linear: cat([x @ w.T * scale + bias for each weight], -1).
//
// With `x_scale` (0-dim, or [..., 1] for one per row), x is replaced by
// round8(x * (1 / x_scale), limit), and the product is multiplied by x_scale before the bias.
#include "tensors.h"

namespace gaudi_cpu {
namespace {

constexpr int64_t kStreamColumns = 2048;  // most columns per product when weights are streamed
constexpr int64_t kRowUnit = 24;          // threads divide many rows in multiples of this
constexpr int64_t kWidenGrain = 1 << 15;  // elements of x that are worth a thread

struct Part {
  Matrix weight;
  Affine affine;
  int64_t column;  // where it starts in the result
};

Part check_part(const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& scale,
                int64_t k, int64_t column) {
  TORCH_CHECK(weight.dim() == 2 && weight.size(1) == k, "linear: a weight must have shape [N, ", k,
              "], got ", weight.sizes());
  Part part{matrix_of(weight, "linear: a weight"), {}, column};
  if (given(bias)) {
    check_float(*bias, "linear: a bias");
    check_shape(*bias, {weight.size(0)}, "linear: a bias");
    part.affine.bias = Values(*bias);
  }
  if (given(scale)) {
    check_fp32(*scale, "linear: a scale");
    if (scale->dim() > 0) check_shape(*scale, {weight.size(0)}, "linear: a scale");
    part.affine.scale = Values(*scale);
  }
  return part;
}

// x as contiguous fp32.
Tensor widen(const Tensor& x) {
  const Tensor dense = x.contiguous();
  if (x.scalar_type() == at::kFloat) return dense;
  const Tensor wide = empty({x.numel()}, at::kFloat);
  float* to = wide.mutable_data_ptr<float>();
  const Bf16* from = reinterpret_cast<const Bf16*>(bytes_of(dense));
  at::parallel_for(0, x.numel(), kWidenGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kLanes) store(to + i, load(from + i, end - i), end - i);
  });
  return wide;
}

// x as contiguous fp32, divided by its scales and rounded to fp8.
Tensor quantize(const Tensor& x, const RowScales& scales) {
  const Tensor dense = x.contiguous(), wide = empty({x.numel()}, at::kFloat);
  if (x.numel() == 0) return wide;
  float* to = wide.mutable_data_ptr<float>();
  const Values from(dense);
  const int64_t k = x.size(-1);
  at::parallel_for(0, x.numel() / k, ceil_div(kWidenGrain, k), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      from.offset(i * k).quantize(to + i * k, k, scales[i], scales.limit);
    }
  });
  return wide;
}

struct Product {
  const float* x;
  const RowScales& x_scales;
  Output out;
  int64_t ldo;

  // Finishes `rows` rows from `row` on, for the part's columns begin..end.
  void block(const Part& part, int64_t row, int64_t rows, int64_t begin, int64_t end) const {
    thread_local Scratch scratch;
    const int64_t k = part.weight.k, ld = round_up(end - begin, kColumnBlock) + kLanes;
    const Matrix weight = part.weight.rows(begin, end - begin);
    const Affine affine = part.affine;
    const Output to = out;
    const bool is_plain = to.dtype == Dtype::fp32 && !affine.scale && !x_scales;
    if (is_plain && rows > kFewRows && k > 0 && end - begin == kColumnBlock) {
      // Straight into the result, whose cache misses then overlap with the arithmetic.
      float bias[kColumnBlock] = {};
      for (int64_t j = 0; j < kColumnBlock && affine.bias; j += kLanes) {
        store(bias + j, affine.bias.vector(begin + j, end));
      }
      float* first = static_cast<float*>(to.data) + row * ldo + part.column + begin;
      return matmul(x + row * k, k, rows, weight, first, ldo, false, bias);
    }
    float* sums = scratch.get(rows * ld);
    matmul(x + row * k, k, rows, weight, sums, ld);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t first = (row + i) * ldo + part.column;
      const float x_scale = x_scales[row + i];
      for (int64_t j = begin; j < end; j += kLanes) {
        to.put(first + j, affine(load(sums + i * ld + j - begin), j, end, x_scale), end - j);
      }
    }
  }

  // Few rows: the given share of the result's columns, so that each weight is read once.
  void stream(at::ArrayRef<Part> parts, int64_t m, int64_t share, int64_t shares) const {
    for (const Part& part : parts) {
      const int64_t unit = part.weight.transposed ? kColumnBlock : 1;
      const auto edge = [&](int64_t s) {
        const int64_t column = std::max<int64_t>(ldo * s / shares - part.column, 0);
        return std::min(round_up(column, unit), part.weight.n);
      };
      for (int64_t j = edge(share), end = edge(share + 1); j < end; j += kStreamColumns) {
        block(part, 0, m, j, std::min(j + kStreamColumns, end));
      }
    }
  }

  // Many rows: the given share of the column blocks laid end to end. A block at the edge of a
  // share is divided by rows.
  void tile(at::ArrayRef<Part> parts, int64_t m, int64_t share, int64_t shares) const {
    const int64_t units = ceil_div(m, kRowUnit);
    int64_t total = 0, position = 0;
    for (const Part& part : parts) total += ceil_div(part.weight.n, kColumnBlock) * units;
    for (const Part& part : parts) {
      for (int64_t j = 0; j < part.weight.n; j += kColumnBlock, position += units) {
        const auto edge = [&](int64_t s) {
          return std::clamp<int64_t>((total * s / shares - position) * kRowUnit, 0, m);
        };
        for (int64_t i = edge(share), end = edge(share + 1); i < end; i += kMaxRows) {
          block(part, i, std::min(kMaxRows, end - i), j, std::min(j + kColumnBlock, part.weight.n));
        }
      }
    }
  }
};

Tensor linear(const Tensor& x, at::TensorList weights, const c10::List<OptionalTensor>& biases,
              const c10::List<OptionalTensor>& scales, const OptionalTensor& x_scale,
              double limit) {
  check_float(x, "linear: x");
  TORCH_CHECK(x.dim() >= 1, "linear: x must have at least one axis");
  TORCH_CHECK(!weights.empty(), "linear: needs at least one weight");
  TORCH_CHECK(biases.size() == weights.size() && scales.size() == weights.size(),
              "linear: biases and scales must have the same length as weights");
  const RowScales x_scales(x, x_scale, limit, "linear: x_scale", "linear: limit");
  const int64_t k = x.size(-1);
  c10::SmallVector<Part, 4> parts;
  int64_t n = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    parts.push_back(check_part(weights[i], biases.get(i), scales.get(i), k, n));
    n += parts.back().weight.n;
  }
  at::DimVector shape(x.sizes());
  shape.back() = n;
  Tensor out = empty(shape, x.scalar_type());
  if (out.numel() == 0) return out;

  const Tensor wide = x_scales ? quantize(x, x_scales) : widen(x);
  const Product product{wide.const_data_ptr<float>(), x_scales, Output(out), n};
  const int64_t m = out.numel() / n, shares = threads_for(m * n * k);
  at::parallel_for(0, shares, 1, [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; ++share) {
      if (m <= kFewRows) {
        product.stream(parts, m, share, shares);
      } else {
        product.tile(parts, m, share, shares);
      }
    }
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gaudi_cpu, m) {
  m.def(
      "linear(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] scales, "
      "Tensor? x_scale=None, float limit=0.0) -> Tensor");
  m.impl("linear", c10::DispatchKey::CPU, TORCH_FN(linear));
  m.impl("linear", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace gaudi_cpu
