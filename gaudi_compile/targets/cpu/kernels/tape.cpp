// A tape: the ops of one step, recorded as they run and then called again with no Python between.
//
// gaudi_cpu::call runs one of Inductor's kernels as an op, so that it is recorded like any other.
// A replay calls each op on the recorded tensors, and copies its results over the recorded ones.
// The weights push the tape out of the processor's caches, so a replay reads as little as it can.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "tensors.h"

namespace gaudi_cpu {
namespace {

constexpr size_t kMostPointers = 127;  // the arguments that C guarantees a function

template <size_t>
using Pointer = void*;

// One of Inductor's kernels and its arguments.
struct Generated {
  int64_t address = 0;
  c10::SmallVector<void*, 8> pointers;

  Generated() = default;
  Generated(int64_t address, at::TensorList tensors) : address(address) {
    TORCH_CHECK(tensors.size() <= kMostPointers, "call: too many tensors");
    for (const Tensor& tensor : tensors) pointers.push_back(tensor.data_ptr());
  }

  // The kernel ignores the pointers beyond its own, as C's calling conventions allow.
  template <size_t... I>
  void call(std::index_sequence<I...>) const {
    reinterpret_cast<void (*)(Pointer<I>...)>(address)(I < pointers.size() ? pointers[I] : 0 ...);
  }
  void operator()() const {
    if (pointers.size() <= 16) return call(std::make_index_sequence<16>{});
    call(std::make_index_sequence<kMostPointers>{});
  }
};

struct Entry {
  c10::OperatorHandle op;
  torch::jit::Stack arguments, results;
  Generated generated;  // if the op is gaudi_cpu::call
};
using Tape = std::vector<Entry>;

thread_local Tape recording;
thread_local int64_t room = 0;  // in bytes, for results; negative once the tape is given up
thread_local int depth = 0;  // only the outermost ops are recorded
thread_local at::CallbackHandle observer = 0;

void call(int64_t address, at::TensorList tensors) {
  const Generated generated(address, tensors);
  if (depth == 1 && !recording.empty()) recording.back().generated = generated;
  generated();
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& f) {
  if (depth++ == 0 && room >= 0) {
    const auto op = c10::Dispatcher::singleton().findOp(*f.operator_name());
    recording.push_back({*op, torch::jit::Stack(f.inputs().begin(), f.inputs().end()), {}, {}});
  }
  return nullptr;
}

void leave(const at::RecordFunction& f, at::ObserverContext*) {
  if (depth == 0 || --depth > 0 || room < 0) return;
  recording.back().results = f.outputs();
  for (const auto& result : f.outputs()) room -= result.isTensor() ? result.toTensor().nbytes() : 0;
  if (room < 0) recording.clear();
}

void record(int64_t most_bytes) {
  depth = 0;
  room = most_bytes;
  auto callback = at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true);
  observer = at::addThreadLocalCallback(callback.scopes({at::RecordScope::FUNCTION}));
}

// Whether an op's effect is all in tensors, and is over when it returns.
bool can_replay(const Entry& entry) {
  const auto& name = entry.op.operator_name().name;
  return (name.starts_with("aten::") || name.starts_with("gaudi")) &&
         std::ranges::all_of(entry.results, [](const auto& result) { return result.isTensor(); });
}

// Returns the tape's address, or 0 if it cannot be replayed.
int64_t finish() {
  at::removeCallback(observer);
  depth = 0;  // `leave` is still called for this op
  Tape tape = std::exchange(recording, {});
  if (!tape.empty()) tape.pop_back();  // this very op
  if (room < 0 || !std::ranges::all_of(tape, can_replay)) return 0;
  return reinterpret_cast<int64_t>(new Tape(std::move(tape)));
}

void replay(int64_t tape) {
  c10::InferenceMode no_bookkeeping;
  torch::jit::Stack stack;
  for (const Entry& entry : *reinterpret_cast<const Tape*>(tape)) {
    if (entry.generated.address) {
      entry.generated();
      continue;
    }
    stack = entry.arguments;
    entry.op.callBoxed(stack);
    for (size_t i = 0; i < entry.results.size(); ++i) {
      const Tensor &to = entry.results[i].toTensor(), &from = stack[i].toTensor();
      if (to.is_alias_of(from)) continue;
      if (to.is_contiguous() && from.is_contiguous() && from.nbytes() == to.nbytes()) {
        std::memcpy(to.data_ptr(), from.const_data_ptr(), to.nbytes());
      } else {
        to.copy_(from);
      }
    }
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gaudi_cpu, m) {
  m.def("call(int address, Tensor[] tensors) -> ()", call);
  m.def("record(int most_bytes) -> ()", record);
  m.def("finish() -> int", finish);
  m.def("replay(int tape) -> ()", replay);
  m.def("forget(int tape) -> ()", [](int64_t tape) { delete reinterpret_cast<Tape*>(tape); });
}

}  // namespace gaudi_cpu
