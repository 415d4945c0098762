// gaudi_cpu::moe: gated experts, of which only the chosen ones are read.
//
// out[t] is the sum over k of weights[t, k] * down[e](activation(gate_up[e](x[t]))), where
// e = ids[t, k]. An id outside 0..E-1 adds nothing. Gate and up are the two halves of gate_up's
// output, or its even and odd entries if `interleaved`. An activation such as "relu2(x)" has no up.
//
// With `x_scale` (0-dim or [T, 1]), x is rounded to fp8 as in linear, and each row h of hidden
// activations becomes round8(h * (1 / s), fp8_limit) * s, where s is `hidden_scale[e]` if given and
// (max|h| + 1e-8) / fp8_limit otherwise.
//
// Choices are grouped by expert. One parallel region computes their hidden activations. In a
// second, each task owns some columns of the result and adds the experts to them in order, which
// makes the sums deterministic.
#include <numeric>

#include "tensors.h"

namespace gaudi_cpu {
namespace {

constexpr int64_t kHiddenColumns = 256;  // most hidden units in a task of the first region
constexpr int64_t kOutputColumns = 512;  // most result columns in a task of the second

enum class Kind { silu, gelu, gelu_tanh, relu, relu2, clamped_swiglu };

Kind parse_activation(std::string_view name) {
  if (name == "silu") return Kind::silu;
  if (name == "gelu") return Kind::gelu;
  if (name == "gelu_tanh") return Kind::gelu_tanh;
  if (name == "relu") return Kind::relu;
  if (name == "relu2") return Kind::relu2;
  TORCH_CHECK(name == "clamped_swiglu", "moe: unknown activation '", name, "'");
  return Kind::clamped_swiglu;
}

// (1 + erf(x / sqrt(2))) / 2, by Abramowitz and Stegun's formula 7.1.26.
INLINE Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  const Vec tail = 0.5f * t * exp(-z * z) *
                   polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f,
                              1.061405429f);
  return x < 0.f ? tail : 1.f - tail;
}

struct Activation {
  Kind kind;
  float alpha, limit;

  INLINE Vec operator()(Vec gate, Vec up) const {
    switch (kind) {
      case Kind::silu: return gate * sigmoid(gate) * up;
      case Kind::gelu: return gate * normal_cdf(gate) * up;
      case Kind::gelu_tanh:
        return gate * sigmoid(1.59576912f * gate * (1.f + 0.044715f * gate * gate)) * up;
      case Kind::relu: return max(gate, Vec{}) * up;
      case Kind::relu2: return max(gate, Vec{}) * gate * up;
      case Kind::clamped_swiglu: break;
    }
    gate = min(gate, splat(limit));
    return (min(max(up, splat(-limit)), splat(limit)) + 1.f) * gate * sigmoid(alpha * gate);
  }
};

// One projection of every expert.
class Projection {
 public:
  Projection(const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& scale,
             const char* name)
      : weight_(matrix_of(weight, name)), weight_stride_(weight.stride(0)) {
    const at::IntArrayRef shape = weight.sizes().slice(0, 2);
    if (given(bias)) {
      check_float(*bias, "moe: a bias");
      check_shape(*bias, shape, "moe: a bias");
      affine_.bias = Values(*bias);
      bias_stride_ = bias->stride(0);
    }
    if (given(scale)) {
      check_fp32(*scale, "moe: a scale");
      check_shape(*scale, shape, "moe: a scale");
      affine_.scale = Values(*scale);
      scale_stride_ = scale->stride(0);
    }
  }

  // Outputs begin..end of one expert, scaled and biased, for contiguous rows of x.
  // `x_scales` is null or has one entry per row.
  void apply(int64_t expert, const float* x, int64_t rows, int64_t begin, int64_t end, float* out,
             int64_t ldo, const float* x_scales = nullptr) const {
    Matrix weight = weight_.rows(begin, end - begin);
    weight.data += expert * weight_stride_ * size_of(weight.dtype);
    matmul(x, weight.k, rows, weight, out, ldo);
    const Affine affine{affine_.scale.offset(expert * scale_stride_),
                        affine_.bias.offset(expert * bias_stride_)};
    if (!affine.scale && !affine.bias && !x_scales) return;
    for (int64_t i = 0; i < rows; ++i) {
      const float x_scale = x_scales ? x_scales[i] : 1.f;
      for (int64_t j = begin; j < end; j += kLanes) {
        float* sums = out + i * ldo + j - begin;
        store(sums, affine(load(sums), j, end, x_scale));
      }
    }
  }

 private:
  Matrix weight_;
  Affine affine_;
  int64_t weight_stride_, bias_stride_ = 0, scale_stride_ = 0;
};

struct Choice {
  int64_t token;
  float weight;
};

// Consecutive choices of one expert.
struct Group {
  int64_t expert, first, rows;
};

struct Routing {
  std::vector<Choice> choices;
  std::vector<Group> groups;
};

// A counting sort by expert that drops the ids outside 0..experts-1.
Routing route(const Tensor& ids, const Tensor& weights, int64_t experts) {
  const auto id = ids.accessor<const int64_t, 2>();
  const auto for_valid = [&](auto f) {
    for (int64_t t = 0; t < id.size(0); ++t) {
      for (int64_t k = 0; k < id.size(1); ++k) {
        if (id[t][k] >= 0 && id[t][k] < experts) f(t, k, id[t][k]);
      }
    }
  };
  std::vector<int64_t> next(experts + 1);
  for_valid([&](int64_t, int64_t, int64_t e) { ++next[e + 1]; });
  std::partial_sum(next.begin(), next.end(), next.begin());
  Routing routing{std::vector<Choice>(next.back()), {}};
  for (int64_t e = 0; e < experts; ++e) {
    for (int64_t first = next[e]; first < next[e + 1]; first += kMaxRows) {
      routing.groups.push_back({e, first, std::min(kMaxRows, next[e + 1] - first)});
    }
  }
  const Values weight(weights);
  const int64_t stride = weights.stride(0);
  for_valid([&](int64_t t, int64_t k, int64_t e) {
    routing.choices[next[e]++] = {t, weight.offset(t * stride)[k]};
  });
  return routing;
}

struct Moe {
  Values x;
  int64_t x_stride, tokens, width, inner;
  Projection gate_up, down;
  Activation activation;
  bool interleaved, has_up;
  Routing routing;
  RowScales x_scales;
  Values hidden_scales;

  // Hidden units begin..end of a group's choices.
  void expand(const Group& group, int64_t begin, int64_t end, float* hidden) const {
    thread_local Scratch scratch;
    const int64_t count = end - begin, half = round_up(count, kColumnBlock), ld = 2 * half + kLanes;
    float* z = scratch.get(group.rows * (ld + width + 1));
    float* rows = z + group.rows * ld;
    float* scales = x_scales ? rows + group.rows * width : nullptr;
    for (int64_t i = 0; i < group.rows; ++i) {
      const int64_t token = routing.choices[group.first + i].token;
      const Values row = x.offset(token * x_stride);
      if (scales) {
        scales[i] = x_scales[token];
        row.quantize(rows + i * width, width, scales[i], x_scales.limit);
      } else {
        row.widen(rows + i * width, width);
      }
    }
    if (interleaved) {
      gate_up.apply(group.expert, rows, group.rows, 2 * begin, 2 * end, z, ld, scales);
    } else {
      gate_up.apply(group.expert, rows, group.rows, begin, end, z, ld, scales);
    }
    if (has_up && !interleaved) {
      gate_up.apply(group.expert, rows, group.rows, inner + begin, inner + end, z + half, ld,
                    scales);
    }
    for (int64_t i = 0; i < group.rows; ++i, z += ld) {
      for (int64_t j = 0; j < count; j += kLanes) {
        Vec gate, up;
        if (interleaved) {
          const Vec a = load(z + 2 * j), b = load(z + 2 * j + kLanes);
          gate = shuffle(a, b, [](int lane) { return 2 * lane; }, Lanes{});
          up = shuffle(a, b, [](int lane) { return 2 * lane + 1; }, Lanes{});
        } else {
          gate = load(z + j);
          up = has_up ? load(z + half + j) : splat(1.f);
        }
        store(hidden + (group.first + i) * inner + begin + j, activation(gate, up), count - j);
      }
    }
  }

  // Rounds a group's finished hidden activations to fp8, in place.
  void round_hidden(const Group& group, float* hidden) const {
    const int64_t count = inner;
    const float limit = x_scales.limit;
    for (int64_t i = 0; i < group.rows; ++i) {
      float* h = hidden + (group.first + i) * count;
      Vec peaks{};
      for (int64_t j = 0; j < count && !hidden_scales; j += kLanes) {
        peaks = max(peaks, abs(load(h + j, count - j)));
      }
      const float s = hidden_scales ? hidden_scales[group.expert] : (max_of(peaks) + 1e-8f) / limit;
      const float inverse = 1.f / s;
      for (int64_t j = 0; j < count; j += kLanes) {
        store(h + j, round8(load(h + j, count - j) * inverse, limit) * s, count - j);
      }
    }
  }

  // Columns begin..end of the result. `totals` has room for them for every token.
  void combine(const float* hidden, int64_t begin, int64_t end, float* totals, Output out) const {
    thread_local Scratch scratch;
    const int64_t count = end - begin, ldt = round_up(count, kLanes);
    const int64_t ld = round_up(count, kColumnBlock) + kLanes;
    std::fill_n(totals, tokens * ldt, 0.f);
    for (const Group& group : routing.groups) {
      float* y = scratch.get(group.rows * ld);
      down.apply(group.expert, hidden + group.first * inner, group.rows, begin, end, y, ld);
      for (int64_t i = 0; i < group.rows; ++i) {
        const Choice choice = routing.choices[group.first + i];
        float* total = totals + choice.token * ldt;
        for (int64_t j = 0; j < count; j += kLanes) {
          store(total + j, load(total + j) + choice.weight * load(y + i * ld + j));
        }
      }
    }
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t j = 0; j < count; j += kLanes) {
        out.put(t * width + begin + j, load(totals + t * ldt + j), count - j);
      }
    }
  }

  void run(Output out) const {
    const int64_t choices = routing.choices.size(), groups = routing.groups.size();
    const int64_t threads = threads_for(choices * inner * width);
    const Tensor hidden_buffer = empty({choices, inner}, at::kFloat);
    float* hidden = hidden_buffer.mutable_data_ptr<float>();
    const int64_t blocks = ceil_div(inner, kHiddenColumns);
    run_tasks(groups * blocks, threads, [&](int64_t task) {
      const int64_t begin = task % blocks * kHiddenColumns;
      expand(routing.groups[task / blocks], begin, std::min(begin + kHiddenColumns, inner), hidden);
    });
    if (x_scales) {
      run_tasks(groups, threads_for(choices * inner),
                [&](int64_t task) { round_hidden(routing.groups[task], hidden); });
    }

    const int64_t shares = round_up(ceil_div(width, kOutputColumns), threads);
    const int64_t columns = round_up(ceil_div(width, shares), kColumnBlock);
    const Tensor totals_buffer = empty({tokens * round_up(width, kLanes)}, at::kFloat);
    float* totals = totals_buffer.mutable_data_ptr<float>();
    run_tasks(ceil_div(width, columns), threads, [&](int64_t task) {
      const int64_t begin = task * columns;
      combine(hidden, begin, std::min(begin + columns, width), totals + tokens * begin, out);
    });
  }
};

Tensor moe(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
           std::string_view activation, bool interleaved, double alpha, double limit,
           const OptionalTensor& gate_up_scale, const OptionalTensor& down_scale,
           const OptionalTensor& x_scale, const OptionalTensor& hidden_scale, double fp8_limit) {
  check_float(x, "moe: x");
  check_float(weights, "moe: weights");
  TORCH_CHECK(x.dim() == 2 && ids.dim() == 2, "moe: x and ids must be 2-D");
  TORCH_CHECK(down.dim() == 3, "moe: down must be 3-D, got ", down.sizes());
  TORCH_CHECK(ids.scalar_type() == at::kLong, "moe: ids must be int64, got ", ids.scalar_type());
  const int64_t tokens = x.size(0), width = x.size(1), experts = down.size(0), inner = down.size(2);
  check_shape(ids, {tokens, ids.size(1)}, "moe: ids");
  check_shape(weights, ids.sizes(), "moe: weights");
  check_shape(down, {experts, width, inner}, "moe: down");
  const bool has_up = !activation.ends_with("(x)");
  if (!has_up) activation.remove_suffix(3);
  check_shape(gate_up, {experts, (1 + has_up) * inner, width}, "moe: gate_up");
  if (given(hidden_scale)) {
    TORCH_CHECK(given(x_scale), "moe: hidden_scale needs x_scale");
    check_fp32(*hidden_scale, "moe: hidden_scale");
    check_shape(*hidden_scale, {experts}, "moe: hidden_scale");
  }
  const Moe layer{Values(x),
                  x.stride(0),
                  tokens,
                  width,
                  inner,
                  Projection(gate_up, gate_up_bias, gate_up_scale, "moe: gate_up"),
                  Projection(down, down_bias, down_scale, "moe: down"),
                  {parse_activation(activation), float(alpha), float(limit)},
                  interleaved && has_up,
                  has_up,
                  route(ids, weights, experts),
                  RowScales(x, x_scale, fp8_limit, "moe: x_scale", "moe: fp8_limit"),
                  given(hidden_scale) ? Values(*hidden_scale) : Values()};
  Tensor out = empty({tokens, width}, x.scalar_type());
  if (out.numel() > 0) layer.run(Output(out));
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gaudi_cpu, m) {
  m.def(
      "moe(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, "
      "Tensor? gate_up_bias, Tensor? down_bias, str activation, bool interleaved, float alpha, "
      "float limit, Tensor? gate_up_scale=None, Tensor? down_scale=None, Tensor? x_scale=None, "
      "Tensor? hidden_scale=None, float fp8_limit=0.0) -> Tensor");
  m.impl("moe", c10::DispatchKey::CPU, TORCH_FN(moe));
  m.impl("moe", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace gaudi_cpu
