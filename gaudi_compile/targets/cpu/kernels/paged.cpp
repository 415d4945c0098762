// gaudi_cpu::paged_attention: one query for each row, over that row's blocks of a paged cache.
//
// The operands are those of gaudi.paged_attention. A task takes one row and one KV head, and walks
// over the row's blocks where they lie, with a running softmax. Unfilled slots are never read.
#include <cmath>
#include <vector>

#include "masks.h"
#include "tensors.h"

namespace gaudi_cpu {
namespace {

constexpr int64_t kRun = 256;  // keys scored at once
static_assert(kRun % kColumnBlock == 0);

// One KV head's slots of a pool [slots, Hkv, D].
Matrix head_of(const Tensor& pool, int64_t head) {
  const Dtype dtype = dtype_of(pool);
  return {bytes_of(pool) + head * pool.stride(1) * size_of(dtype), dtype, pool.size(0),
          pool.size(2), pool.stride(0), false};
}

struct Paged {
  Tensor q, k, v, q2, k2;
  std::vector<std::vector<Span>> runs;  // of slots, for each row
  Values sinks;
  float scale, softcap;  // softcap is 0 when there is none

  // Turns `count` products into weights in place. Gives the factor for what was summed before.
  float weigh(float* scores, int64_t count, float& peak, float& total) const {
    const float factor = softcap != 0 ? scale / softcap : scale, cap = softcap;
    Vec peaks = splat(peak), totals{};
    for (int64_t j = 0; j < count; j += kLanes) {
      Vec score = load(scores + j) * factor;
      if (cap != 0) score = cap * tanh(score);
      score = mask_bias(Values(), j, count) == 0.f ? score : splat(-kInfinity);
      peaks = max(peaks, score);
      store(scores + j, score);
    }
    const float top = max_of(peaks), decay = top == peak ? 1.f : std::exp(peak - top);
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec weights = exp(load(scores + j) - top);
      totals += weights;
      store(scores + j, weights);
    }
    peak = top;
    total = total * decay + sum_of(totals);
    return decay;
  }

  void attend(int64_t row, int64_t kv_head, Output out) const {
    thread_local Scratch scratch;
    const int64_t group = q.size(1) / k.size(1), first = kv_head * group, width = v.size(2);
    const int64_t ldq = round_up(q.size(2), kLanes), ldv = round_up(width, kColumnBlock);
    const int64_t ldq2 = q2.defined() ? round_up(q2.size(2), kLanes) : 0;
    float* values = scratch.get(group * (ldv + kRun + ldq + ldq2 + 2));
    float *scores = values + group * ldv, *wide = scores + group * kRun;
    float *wide2 = wide + group * ldq, *peaks = wide2 + group * ldq2, *totals = peaks + group;
    std::fill_n(values, group * ldv, 0.f);
    for (int64_t r = 0; r < group; ++r) {
      const auto widen = [&](const Tensor& from, float* to) {
        Values(from).offset(row * from.stride(0) + (first + r) * from.stride(1)).widen(to, from.size(2));
      };
      widen(q, wide + r * ldq);
      if (ldq2) widen(q2, wide2 + r * ldq2);
      const float sink = sinks ? sinks[first + r] : -kInfinity;
      peaks[r] = sink;
      totals[r] = sink != -kInfinity;
    }
    for (const Span& run : runs[row]) {
      const auto of = [&](const Tensor& pool) {
        return head_of(pool, kv_head).rows(run.begin, run.size());
      };
      matmul(wide, ldq, group, of(k), scores, kRun);
      if (ldq2) matmul(wide2, ldq2, group, of(k2), scores, kRun, /*accumulate=*/true);
      for (int64_t r = 0; r < group; ++r) {
        const float decay = weigh(scores + r * kRun, run.size(), peaks[r], totals[r]);
        float* sums = values + r * ldv;
        for (int64_t d = 0; d < width; d += kLanes) store(sums + d, load(sums + d) * decay);
      }
      matmul(scores, kRun, group, of(v).t(), values, ldv, /*accumulate=*/true);
    }
    for (int64_t r = 0; r < group; ++r) {
      const float inverse = totals[r] == 0 ? 0.f : 1.f / totals[r];
      const int64_t start = (row * q.size(1) + first + r) * width;
      for (int64_t d = 0; d < width; d += kLanes) {
        out.put(start + d, load(values + r * ldv + d) * inverse, width - d);
      }
    }
  }
};

void check_pool(const Tensor& pool, const Tensor& like, int64_t width, const char* name) {
  check_shape(pool, {like.size(0), like.size(1), width}, name);
  TORCH_CHECK(pool.is_contiguous() && dtype_of(pool) != Dtype::boolean, name,
              " must be contiguous and hold floats");
}

Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const OptionalTensor& blocks, const Tensor& owners, const Tensor& filled,
                       int64_t page, double scale, std::optional<double> softcap,
                       const OptionalTensor& sinks, const OptionalTensor& q2,
                       const OptionalTensor& k2) {
  TORCH_CHECK(q.dim() == 3 && k.dim() == 3 && v.dim() == 3 && k.size(1) > 0 &&
                  q.size(1) % k.size(1) == 0 && page > 0 && given(q2) == given(k2),
              "paged_attention: the queries do not fit the pools");
  check_float(q, "paged_attention: q");
  check_pool(k, k, q.size(2), "paged_attention: k");
  check_pool(v, k, v.size(2), "paged_attention: v");
  Paged a{q, k, v, {}, {}, std::vector<std::vector<Span>>(q.size(0)), {},
          static_cast<float>(scale), static_cast<float>(softcap.value_or(0))};
  if (given(q2)) {
    check_float(*q2, "paged_attention: q2");
    check_shape(*q2, {q.size(0), q.size(1), q2->size(-1)}, "paged_attention: q2");
    check_pool(*k2, k, q2->size(2), "paged_attention: k2");
    a.q2 = *q2;
    a.k2 = *k2;
  }
  if (given(sinks)) {
    check_float(*sinks, "paged_attention: sinks");
    check_shape(*sinks, {q.size(1)}, "paged_attention: sinks");
    a.sinks = Values(*sinks);
  }
  const Tensor& numbers = given(blocks) ? *blocks : owners;
  check_shape(filled, owners.sizes(), "paged_attention: filled");
  check_shape(numbers, owners.sizes(), "paged_attention: blocks");
  const auto row_of = owners.accessor<int64_t, 1>(), count_of = filled.accessor<int64_t, 1>();
  const auto number_of = numbers.accessor<int64_t, 1>();
  int64_t keys = 0;
  for (int64_t i = 0; i < owners.size(0); ++i) {
    const int64_t row = row_of[i], block = given(blocks) ? number_of[i] : i;
    if (row < 0 || row >= q.size(0)) continue;
    TORCH_CHECK_INDEX(block >= 0 && block < k.size(0) / page, "paged_attention: no block ", block);
    const int64_t end = block * page + std::min(count_of[i], page);
    for (int64_t slot = block * page; slot < end; slot += kRun) {
      a.runs[row].push_back({slot, std::min(slot + kRun, end)});
    }
    keys += end - block * page;
  }
  Tensor out = empty({q.size(0), q.size(1), v.size(2)}, q.scalar_type());
  const int64_t heads = k.size(1), work = keys * q.size(1) * (k.size(2) + v.size(2));
  run_tasks(q.size(0) * heads, threads_for(work),
            [&](int64_t task) { a.attend(task / heads, task % heads, Output(out)); });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gaudi_cpu, m) {
  m.def(
      "paged_attention(Tensor q, Tensor k, Tensor v, Tensor? blocks, Tensor owners, Tensor filled, "
      "int page, float scale, float? softcap, Tensor? sinks, Tensor? q2, Tensor? k2) -> Tensor");
  m.impl("paged_attention", c10::DispatchKey::CPU, TORCH_FN(paged_attention));
  m.impl("paged_attention", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace gaudi_cpu
