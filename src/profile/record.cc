#include "profile/record.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <mutex>

#include "core/arguments.h"
#include "core/thread_id.h"
#include "cpu/ceilings.h"
#include "cpu/counters.h"
#include "latentops/check.h"

namespace latentops {
namespace {

// Stands between a kernel and its pool, to count the workers and read the other threads' counters.
struct Meter {
  static void parallel_for(void* erased, int workers, void (*work)(void*, int), void* job) {
    Meter& meter = *static_cast<Meter*>(erased);
    auto counted = [&](int worker) {
      if (thread_id() == meter.caller) return work(job, worker);
      const cpu::Counts before = cpu::counts_of_thread();
      work(job, worker);
      meter.add(before, cpu::counts_of_thread());
    };
    meter.threads = std::max(meter.threads, workers);
    const auto each = [](void* body, int worker) {
      (*static_cast<decltype(counted)*>(body))(worker);
    };
    meter.given.parallel_for(meter.given.pool, workers, each, &counted);
  }

  void add(cpu::Counts before, cpu::Counts after) {
    instructions += after.instructions - before.instructions;
    cycles += after.cycles - before.cycles;
  }

  const Context& given;
  pid_t caller = thread_id();
  int threads = 1;
  std::atomic<uint64_t> instructions = 0;
  std::atomic<uint64_t> cycles = 0;
};

void run_on_cpu(const CheckedCall& checked, ProfiledCall& call) {
  Meter meter{checked.context};
  Context context = checked.context;
  context.parallel_for = Meter::parallel_for;
  context.pool = &meter;
  const cpu::Counts before = cpu::counts_of_thread();
  call.start = steady_seconds();
  checked.kernel.run(checked.args, context);
  call.seconds = steady_seconds() - call.start;
  meter.add(before, cpu::counts_of_thread());
  call.lane = meter.caller;
  call.threads = meter.threads;
  if (meter.cycles > 0)
    call.instructions_per_cycle =
        static_cast<double>(meter.instructions) / static_cast<double>(meter.cycles);
}

std::string kernel_name(const CheckedCall& checked) {
  const Operator& op = checked.op;
  const bool on_cpu = checked.device.type == DeviceType::cpu;
  const bool is_reference = &checked.kernel == &op.forward.reference;
  std::string name(is_reference                  ? "reference"
                   : on_cpu && op.plugin.empty() ? isa()
                                                 : name_of(checked.device.type));
  if (!op.plugin.empty()) name += " of " + op.plugin;
  for (size_t i = 0; on_cpu && !is_reference && i < op.tiles.size(); ++i)
    name += text(" ", op.tiles[i].name, "=", checked.context.tiles[i]);
  return name;
}

// A plug-in's cost may be anything.
double sane(double amount) { return std::isfinite(amount) && amount > 0 ? amount : 0; }

Record described(const CheckedCall& checked) {
  const Operator& op = checked.op;
  const Cost cost = op.forward.cost ? op.forward.cost(checked.args) : Cost{};
  Record record{.call = {.op = op.name,
                         .kernel = kernel_name(checked),
                         .tensors = {},
                         .device = checked.device},
                .in_bf16 = cost.in_bf16};
  double all_bytes = 0;
  for (const Argument& argument : op.arguments) {
    if (!argument.is_tensor() || !field_of<Tensor>(checked.args, argument)) continue;
    const auto& tensor = field_of<Tensor>(checked.args, argument);
    record.call.tensors.push_back({argument.name, tensor.dtype, tensor.shape});
    auto bytes = static_cast<double>(tensor.elements() > 0 ? size_of(tensor.dtype) : 0);
    for (int axis = 0; axis < tensor.rank(); ++axis)
      bytes *= tensor.strides[axis] == 0 ? 1 : static_cast<double>(tensor.shape[axis]);
    all_bytes += bytes;
  }
  record.call.bytes = cost.bytes != Cost::kEveryTensor ? sane(cost.bytes) : all_bytes;
  record.call.operations = sane(cost.operations);
  return record;
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::shared_ptr<const Record> run_and_record(const CheckedCall& call) {
  auto record = std::make_shared<Record>(described(call));
  if (call.device.type == DeviceType::cpu) {
    run_on_cpu(call, record->call);
    return record;
  }
  record->call.lane = reinterpret_cast<intptr_t>(call.context.stream);
  record->interval = cuda::timed(call.context, [&] { call.kernel.run(call.args, call.context); });
  return record->interval ? record : nullptr;
}

std::vector<ProfiledCall> completed(const std::vector<std::shared_ptr<const Record>>& records,
                                    double origin) {
  std::vector<ProfiledCall> calls;
  calls.reserve(records.size());
  cuda::Timeline timeline(steady_seconds);
  for (const auto& record : records) {
    ProfiledCall& call = calls.emplace_back(record->call);
    if (record->interval) {
      std::tie(call.start, call.seconds) = timeline.place(*record->interval);
      call.bandwidth = cuda::bandwidth(call.device.index);
    } else {
      call.bandwidth = cpu::bandwidth(call.threads, call.bytes);
      call.peak = cpu::peak(call.threads, record->in_bf16);
    }
    call.start = std::max(0.0, call.start - origin);
  }
  std::ranges::stable_sort(calls, {}, &ProfiledCall::start);
  std::map<std::tuple<DeviceType, int, int64_t>, double> ends;
  for (ProfiledCall& call : calls) {
    double& end = ends.try_emplace({call.device.type, call.device.index, call.lane}, call.start)
                      .first->second;
    call.start =
        std::max(call.start, end);  // A GPU's clock is coarse, and calls in a lane never overlap.
    call.idle_before = call.start - end;
    end = call.start + call.seconds;
  }
  return calls;
}

}  // namespace latentops
