// Which keys the rows of an attention task can see.
#pragma once

#include <string_view>

#include "tensors.h"

namespace gaudi_cpu {

struct Span {
  int64_t begin = 0, end = 0;

  bool empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
  Span operator&(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The smallest span that holds both.
  Span operator|(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// What a row of the mask adds to the scores of keys j onwards: -inf for a hidden key and from
// `end` on.
INLINE Vec mask_bias(const Values& mask, int64_t j, int64_t end) {
  Vec bias{};
  if (mask.dtype == Dtype::boolean) {
    const bool* flags = reinterpret_cast<const bool*>(mask.data) + j * mask.stride;
    bias = load(flags, end - j, mask.stride) == 0.f ? splat(-kInfinity) : Vec{};
  } else if (mask) {
    bias = mask.vector(j, end);
  }
  if (end - j >= kLanes) return bias;
  return kLaneIndex < static_cast<int32_t>(end - j) ? bias : splat(-kInfinity);
}

// Keys 0..end, less those that the mask hides at either end.
inline Span visible_keys(const Values& mask, int64_t end) {
  if (!mask) return {0, end};
  const auto hidden = [&](int64_t from, int64_t to) {
    return sum_of(mask_bias(mask, from, to) == -kInfinity ? Vec{} : splat(1.f)) == 0.f;
  };
  int64_t begin = 0;
  while (end >= kLanes && hidden(end - kLanes, end)) end -= kLanes;
  while (end > 0 && hidden(end - 1, end)) --end;
  while (begin + kLanes <= end && hidden(begin, begin + kLanes)) begin += kLanes;
  while (begin < end && hidden(begin, begin + 1)) ++begin;
  return {begin, end};
}

struct Row {
  Values mask;
  Span visible;
};

// A mask that shows just the first keys is no longer needed once their number is known.
inline Row row_of(const Values& mask, int64_t end) {
  if (mask && mask.dtype == Dtype::boolean && mask.stride == 1) {
    const std::string_view flags(mask.data, end);
    const size_t shown = std::min(flags.find('\0'), flags.size());
    if (flags.find_first_not_of('\0', shown) == flags.npos) return {Values(), {0, int64_t(shown)}};
  }
  return {mask, visible_keys(mask, end)};
}

// The rows that see some of these keys.
inline Span active_rows(at::ArrayRef<Row> rows, Span keys) {
  Span active;
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    if (!(rows[r].visible & keys).empty()) active = active | Span{r, r + 1};
  }
  return active;
}

}  // namespace gaudi_cpu
