// gaudi_cpu::attention: blocked attention with a running softmax.
//
// For q [B, H, Q, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv], scores q.k * scale are soft-capped
// and then masked. `causal` lets query i see keys 0..i, and `sinks` adds one logit per head to the
// softmax's denominator. A row that sees no key gives zeros. Keys before the first and after the
// last that a task can see are never read. A mask entry is added to its score, unless it is -inf
// or at most `replaces_below`: then it takes the score's place.
//
// A task takes a block of queries of all the heads that share one KV head, as the rows of a single
// matrix, and walks over the keys those rows can see. When there are too few tasks to keep the
// threads busy, the keys are split as well and the partial results merged.
//
// With `fp8_scales` = (sq, sk, sv, sp), k and v are fp8, q becomes round8(q * (1 / sq), limit), the
// scores gain the factor sq * sk, and the result is (round8(p * (1 / sp), limit) @ v) * sp * sv for
// the normalised probabilities p. A task then keeps whole rows of scores, and keys are never split.
#include <cmath>
#include <numeric>

#include "masks.h"
#include "tensors.h"

namespace gaudi_cpu {
namespace {

constexpr int64_t kTaskRows = 192;    // queries times heads in a task
constexpr int64_t kKeyBlock = 128;    // keys scored at once
constexpr int64_t kStreamKeys = 384;  // the same with few rows, where longer runs prefetch better
constexpr int64_t kSplitRows = 64;    // most rows in a task whose keys may be split
constexpr int64_t kSplitKeys = 32;    // fewest keys worth a split
constexpr int64_t kKeptScores = 1 << 17;  // scores in an fp8 task, which should stay in L2,
constexpr int64_t kKeptRows = 48;         // unless that leaves fewer rows than this
static_assert(kKeyBlock % kColumnBlock == 0 && kStreamKeys % kColumnBlock == 0);

// What a logit counts for beside the largest one.
float share(float logit, float peak) {
  return logit == peak ? 1.f : logit == -kInfinity ? 0.f : std::exp(logit - peak);
}

// The running softmax of some rows. With w = exp(score - peak): sum(w * v), the peak and sum(w).
struct State {
  float *values, *peaks, *totals;

  State(float* memory, int64_t rows, int64_t ld)
      : values(memory), peaks(values + rows * ld), totals(peaks + rows) {}
  static int64_t floats(int64_t rows, int64_t ld) { return round_up(rows * (ld + 2), 16); }
};

// The strides of the first three axes, 0 where the axis is broadcast.
struct Strides {
  int64_t of[3] = {};

  Strides() = default;
  explicit Strides(const Tensor& t) {
    for (int axis = 0; axis < 3; ++axis) of[axis] = t.size(axis) == 1 ? 0 : t.stride(axis);
  }
  int64_t operator()(int64_t batch, int64_t head, int64_t query) const {
    return batch * of[0] + head * of[1] + query * of[2];
  }
};

// Row r of a task is query `query + r / group` of head `kv_head * group + r % group`.
struct Task {
  int64_t batch, kv_head, query, rows;
};

struct Attention {
  int64_t batches, heads, kv_heads, group, queries, query_block, ldv;
  Values q, mask, sinks;
  Matrix k, v;
  Strides q_strides, k_strides, v_strides, mask_strides;
  float scale, softcap;  // softcap is 0 when there is none
  float replaces_below;
  bool causal;
  float limit = 0, sq = 1, sv = 1, sp = 1;  // limit is 0 when nothing is rounded to fp8

  int64_t tasks() const { return batches * kv_heads * ceil_div(queries, query_block); }

  // Later queries come first: under a causal mask they are the longest tasks.
  Task task(int64_t index) const {
    const int64_t query = (tasks() - 1 - index) / (batches * kv_heads) * query_block;
    return {index / kv_heads % batches, index % kv_heads, query,
            std::min(query_block, queries - query) * group};
  }

  // Turns one row's scores for `keys` into weights, in place, and updates its running softmax.
  void weigh(float* scores, Span keys, Span visible, Values row_mask, const State& state,
             int64_t row) const {
    const int64_t count = keys.size();
    const int64_t live = std::clamp<int64_t>(visible.end - keys.begin, 0, count);
    const float factor = softcap != 0 ? scale / softcap : scale, cap = softcap;
    const float ceiling = replaces_below;
    Vec peaks = splat(state.peaks[row]);
    for (int64_t j = 0; j < live; j += kLanes) {
      Vec score = load(scores + j) * factor;
      if (cap != 0) score = cap * tanh(score);
      const Vec bias = mask_bias(row_mask, keys.begin + j, keys.begin + live);
      score = bias <= ceiling ? bias : score + bias;
      peaks = max(peaks, score);
      store(scores + j, score);
    }
    const float peak = max_of(peaks), shift = peak == -kInfinity ? 0.f : peak;
    Vec totals{};
    int64_t j = 0;
    for (; j < live; j += kLanes) {
      const Vec weights = exp(load(scores + j) - shift);
      totals += weights;
      store(scores + j, weights);
    }
    for (; j < count; j += kLanes) store(scores + j, Vec{});
    if (state.peaks[row] == -kInfinity) state.peaks[row] = peak;  // nothing is summed yet
    if (peak != state.peaks[row]) {
      const Vec decay = exp(splat(state.peaks[row] - peak));
      float* values = state.values + row * ldv;
      for (int64_t d = 0; d < v.k; d += kLanes) store(values + d, load(values + d) * decay);
      state.totals[row] *= decay[0];
      state.peaks[row] = peak;
    }
    state.totals[row] += sum_of(totals);
  }

  // Widens a task's queries, describes its rows and clears `state`. Returns the keys it can see.
  Span prepare(const Task& t, float* wide_q, int64_t ldq, Row* rows, const State& state) const {
    Span all;
    for (int64_t r = 0; r < t.rows; ++r) {
      const int64_t head = t.kv_head * group + r % group, query = t.query + r / group;
      const Values row = q.offset(q_strides(t.batch, head, query));
      limit ? row.quantize(wide_q + r * ldq, k.k, sq, limit) : row.widen(wide_q + r * ldq, k.k);
      const bool is_same_query = r % group > 0 || (r > 0 && !causal && mask_strides.of[2] == 0);
      if (is_same_query && mask_strides.of[1] == 0) {
        rows[r] = rows[r - 1];
        continue;
      }
      const int64_t end = causal ? std::min(query + 1, k.n) : k.n;
      rows[r] = row_of(mask.offset(mask_strides(t.batch, head, query)), end);
      all = all | rows[r].visible;
    }
    std::fill_n(state.values, t.rows * ldv, 0.f);
    std::fill_n(state.peaks, t.rows, -kInfinity);
    std::fill_n(state.totals, t.rows, 0.f);
    return all;
  }

  // Turns one row's `count` weights, which are all it has, into rounded probabilities.
  void round_row(float* weights, int64_t count, float peak, float total, float sink) const {
    const float top = std::max(peak, sink), own = share(peak, top);
    const float factor = own / (own * total + share(sink, top)), inverse = 1.f / sp, most = limit;
    for (int64_t j = 0; j < count; j += kLanes) {
      store(weights + j, round8(load(weights + j) * factor * inverse, most));
    }
  }

  // Fills `state` from one of `splits` equal parts of the keys that the task can see.
  void attend(const Task& t, int64_t split, int64_t splits, const State& state) const {
    thread_local Scratch scratch;
    const int64_t ldq = round_up(k.k, kLanes), block = t.rows <= kFewRows ? kStreamKeys : kKeyBlock;
    const int64_t run = limit ? k.n : block;  // keys weighed at once
    const int64_t ld = limit ? round_up(run, kColumnBlock) + kLanes : block;
    float* wide_q = scratch.get(t.rows * (ldq + ld));
    float* scores = wide_q + t.rows * ldq;
    c10::SmallVector<Row, kTaskRows> rows(t.rows);
    const Span all = prepare(t, wide_q, ldq, rows.data(), state);
    Matrix head_k = k, head_v = v;
    head_k.data += k_strides(t.batch, t.kv_head, 0) * size_of(k.dtype);
    head_v.data += v_strides(t.batch, t.kv_head, 0) * size_of(v.dtype);
    const int64_t end = all.begin + all.size() * (split + 1) / splits;
    for (int64_t first = all.begin + all.size() * split / splits; first < end; first += run) {
      const Span keys{first, std::min(first + run, end)}, active = active_rows(rows, keys);
      const auto for_blocks = [&](auto f) {
        for (int64_t j = first; j < keys.end; j += block) {
          const Span part = keys & Span{j, j + block};
          const Span seeing = run <= block ? active : active_rows(rows, part);
          f(part, seeing, scores + seeing.begin * ld + j - first);
        }
      };
      for_blocks([&](Span part, Span r, float* to) {
        matmul(wide_q + r.begin * ldq, ldq, r.size(), head_k.rows(part.begin, part.size()), to, ld);
      });
      for (int64_t r = active.begin; r < active.end; ++r) {
        weigh(scores + r * ld, keys, rows[r].visible, rows[r].mask, state, r);
        if (!limit) continue;
        round_row(scores + r * ld, keys.size(), state.peaks[r], state.totals[r],
                  sinks ? sinks[t.kv_head * group + r % group] : -kInfinity);
      }
      for_blocks([&](Span part, Span r, const float* weights) {
        matmul(weights, ld, r.size(), head_v.rows(part.begin, part.size()).t(),
               state.values + r.begin * ldv, ldv, /*accumulate=*/true);
      });
    }
  }

  // Merges the states of a task's splits, adds the sinks and writes the normalised rows.
  void finish(const Task& t, at::ArrayRef<State> states, Output out) const {
    c10::SmallVector<float, 16> shares(states.size());
    for (int64_t r = 0; r < t.rows; ++r) {
      const int64_t head = t.kv_head * group + r % group, query = t.query + r / group;
      const int64_t first = ((t.batch * heads + head) * queries + query) * v.k;
      if (limit) {  // the rounded probabilities were normalised already
        for (int64_t d = 0; d < v.k; d += kLanes) {
          out.put(first + d, load(states[0].values + r * ldv + d) * sp * sv, v.k - d);
        }
        continue;
      }
      const float sink = sinks ? sinks[head] : -kInfinity;
      float peak = sink;
      for (const State& state : states) peak = std::max(peak, state.peaks[r]);
      // With nothing visible the peak is -inf and the total 1, which leaves zeros.
      float total = share(sink, peak);
      for (size_t s = 0; s < states.size(); ++s) {
        shares[s] = share(states[s].peaks[r], peak);
        total += shares[s] * states[s].totals[r];
      }
      for (int64_t d = 0; d < v.k; d += kLanes) {
        Vec sum{};
        for (size_t s = 0; s < states.size(); ++s) {
          sum += shares[s] * load(states[s].values + r * ldv + d);
        }
        out.put(first + d, sum * (1.f / total), v.k - d);
      }
    }
  }

  void run(Output out) const {
    const int64_t count = tasks(), rows = query_block * group, floats = State::floats(rows, ldv);
    const int64_t threads = threads_for(batches * heads * queries * k.n * (k.k + v.k));
    int64_t splits = 1;
    if (!limit && rows <= kSplitRows && count < 4 * threads) {
      splits = std::min(threads / std::gcd(count, threads), k.n / kSplitKeys);
    }
    if (splits <= 1) {
      return run_tasks(count, threads, [&](int64_t index) {
        thread_local Scratch scratch;
        const State state(scratch.get(floats), rows, ldv);
        attend(task(index), 0, 1, state);
        finish(task(index), state, out);
      });
    }
    thread_local Scratch scratch;
    float* memory = scratch.get(count * splits * floats);
    c10::SmallVector<State, 16> states;
    for (int64_t i = 0; i < count * splits; ++i) {
      states.emplace_back(memory + i * floats, rows, ldv);
    }
    run_tasks(count * splits, threads,
              [&](int64_t i) { attend(task(i / splits), i % splits, splits, states[i]); });
    for (int64_t i = 0; i < count; ++i) {
      finish(task(i), at::ArrayRef<State>(states).slice(i * splits, splits), out);
    }
  }
};

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                     std::optional<double> softcap, const OptionalTensor& sinks) {
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && v.dim() == 4, "attention: q, k and v must be 4-D");
  check_float(q, "attention: q");
  TORCH_CHECK(k.scalar_type() == v.scalar_type() &&
                  (k.scalar_type() == q.scalar_type() || k.scalar_type() == at::kFloat8_e4m3fn),
              "attention: k and v must both have q's dtype or both be float8_e4m3fn, got ",
              k.scalar_type(), " and ", v.scalar_type());
  check_shape(k, {q.size(0), k.size(1), k.size(2), q.size(3)}, "attention: k");
  check_shape(v, {q.size(0), k.size(1), k.size(2), v.size(3)}, "attention: v");
  TORCH_CHECK(k.size(1) > 0 && q.size(1) % k.size(1) == 0, "attention: ", q.size(1),
              " query heads are not a multiple of ", k.size(1), " key heads");
  TORCH_CHECK(!softcap || (*softcap > 0 && std::isfinite(*softcap)),
              "attention: softcap must be positive and finite");
  if (given(mask)) {
    if (mask->scalar_type() != at::kBool) check_float(*mask, "attention: a mask that is not bool");
    const int64_t full[] = {q.size(0), q.size(1), q.size(2), k.size(2)};
    for (int axis = 0; axis < 4; ++axis) {
      TORCH_CHECK(mask->dim() == 4 && (mask->size(axis) == 1 || mask->size(axis) == full[axis]),
                  "attention: mask must be 4-D and broadcast to ", at::IntArrayRef(full), ", got ",
                  mask->sizes());
    }
  }
  if (given(sinks)) {
    check_float(*sinks, "attention: sinks");
    check_shape(*sinks, {q.size(1)}, "attention: sinks");
  }
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                 double scale, bool causal, std::optional<double> softcap,
                 const OptionalTensor& sinks, const OptionalTensor& fp8_scales, double limit,
                 std::optional<double> replaces_below) {
  check_arguments(q, k, v, mask, softcap, sinks);
  if (given(fp8_scales)) {
    check_fp32(*fp8_scales, "attention: fp8_scales");
    check_shape(*fp8_scales, {4}, "attention: fp8_scales");
    check_limit(limit, "attention: limit");
    TORCH_CHECK(k.scalar_type() == at::kFloat8_e4m3fn, "attention: fp8_scales needs fp8 k and v");
  }
  Tensor out = empty({q.size(0), q.size(1), q.size(2), v.size(3)}, q.scalar_type());
  if (out.numel() == 0) return out;
  const Tensor keys = k.stride(3) == 1 ? k : k.contiguous();
  const Tensor values = v.stride(3) == 1 ? v : v.contiguous();

  Attention a;
  a.batches = q.size(0);
  a.heads = q.size(1);
  a.kv_heads = k.size(1);
  a.group = a.heads / a.kv_heads;
  a.queries = q.size(2);
  a.ldv = round_up(v.size(3), kColumnBlock);
  a.q = Values(q);
  a.k = matrix_of(keys, "attention: k");
  a.v = matrix_of(values, "attention: v");
  a.q_strides = Strides(q);
  a.k_strides = Strides(keys);
  a.v_strides = Strides(values);
  if (given(mask) && mask->numel() > 0) {
    a.mask = Values(*mask);
    a.mask_strides = Strides(*mask);
    if (mask->size(3) == 1) a.mask.stride = 0;
  }
  if (given(sinks)) a.sinks = Values(*sinks);
  a.scale = scale;
  a.softcap = softcap.value_or(0);
  a.replaces_below = replaces_below.value_or(-kInfinity);
  a.causal = causal;
  int64_t rows = kTaskRows;
  if (given(fp8_scales)) {
    const Values scales(*fp8_scales);
    a.limit = limit;
    a.sq = scales[0];
    a.scale = a.scale * a.sq * scales[1];
    a.sv = scales[2];
    a.sp = scales[3];
    rows = std::clamp(kKeptScores / (a.k.n + 1), kKeptRows, kTaskRows);
  }
  a.query_block = ceil_div(a.queries, ceil_div(a.queries, std::max<int64_t>(rows / a.group, 1)));
  a.run(Output(out));
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gaudi_cpu, m) {
  m.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal, "
      "float? softcap, Tensor? sinks, Tensor? fp8_scales=None, float limit=0.0, "
      "float? replaces_below=None) -> Tensor");
  m.impl("attention", c10::DispatchKey::CPU, TORCH_FN(attention));
  m.impl("attention", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace gaudi_cpu
