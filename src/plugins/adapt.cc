#include "plugins/adapt.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "cuda/queue.h"
#include "latentops/check.h"

namespace latentops {
namespace {

// Argument structs cross the boundary as they are. If Tensor ever changes, they must be translated.
static_assert(sizeof(Dims) == sizeof(latentops_dims) && sizeof(Tensor) == sizeof(latentops_view) &&
              offsetof(Tensor, dtype) == offsetof(latentops_view, dtype) &&
              offsetof(Tensor, device) == offsetof(latentops_view, device) &&
              offsetof(Tensor, read_only) == offsetof(latentops_view, read_only) &&
              offsetof(Tensor, shape) == offsetof(latentops_view, shape) &&
              offsetof(Tensor, strides) == offsetof(latentops_view, strides));
static_assert(Autocast{LATENTOPS_AUTOCAST_CACHE} == Autocast::cache &&
              Autocast{LATENTOPS_AUTOCAST_LOW} == Autocast::low &&
              Autocast{LATENTOPS_AUTOCAST_ACTIVATION} == Autocast::activation &&
              Autocast{LATENTOPS_AUTOCAST_WEIGHT} == Autocast::weight &&
              Autocast{LATENTOPS_AUTOCAST_FP32} == Autocast::fp32);
static_assert(LATENTOPS_ALL_AXES == OutputRule::Axis::kAll &&
              LATENTOPS_ALL_BUT_LAST_AXIS == OutputRule::Axis::kAllButLast);

// One line of printable text, whatever a plug-in has put there.
std::string printable(std::string_view message) {
  std::string line(message);
  std::ranges::replace_if(
      line, [](char letter) { return static_cast<unsigned char>(letter) < ' '; }, ' ');
  return line;
}

struct Answer {
  int64_t size;
  Cost cost;
  std::string reason;
};

Answer call(latentops_hook hook, const void* args, const Context& context = {},
            const Site& site = {}) {
  latentops_frame frame;
  std::memset(&frame, 0, offsetof(latentops_frame, message) + 1);
  frame.args = args;
  const latentops_context given = {.size = sizeof given,
                                   .workspace = context.workspace.data(),
                                   .workspace_size = context.workspace.size(),
                                   .parallel_for = context.parallel_for,
                                   .pool = context.pool,
                                   .threads = context.threads,
                                   .reference = 0,
                                   .stream = context.stream};
  frame.context = &given;
  static_assert(sizeof frame.tiles == sizeof context.tiles);
  std::ranges::copy(context.tiles, frame.tiles);
  frame.device_index = context.device;
  frame.isa = static_cast<int32_t>(context.isa);
  frame.stream_from_bytes = context.stream_from_bytes;
  frame.site = (site.follows_operator ? LATENTOPS_FOLLOWS_OPERATOR : 0) |
               (site.is_transposed ? LATENTOPS_IS_TRANSPOSED : 0) |
               (site.host_compiles ? LATENTOPS_HOST_COMPILES : 0);
  const latentops_status status = hook.call(hook.state, &frame);
  if (status == LATENTOPS_OUT_OF_MEMORY) throw std::bad_alloc();
  const std::string message =
      printable({frame.message, strnlen(frame.message, sizeof frame.message)});
  if (status == LATENTOPS_OK)
    return {frame.size, {frame.operations, frame.bytes, frame.in_bf16 != 0}, message};
  const bool is_ours = (status >= LATENTOPS_TYPE_ERROR && status <= LATENTOPS_INDEX_ERROR) ||
                       status == LATENTOPS_DEVICE_ERROR;
  throw is_ours ? Error(ErrorKind{status}, message)
                : Error(ErrorKind::plugin, "the plug-in failed: " + message);
}

std::string_view text_at(const char* words) {
  require(words != nullptr, "a name", "text", "NULL");
  return words;
}

template <class T, class Convert>
auto each(const T* items, size_t count, Convert convert) {
  // The longest list is the bytes of an argument struct.
  require(count == 0 || (items != nullptr && count <= kMaxArgsSize), "a list",
          text("at most ", kMaxArgsSize, " items"), count);
  std::vector<decltype(convert(*items))> converted;
  converted.reserve(count);
  for (const T& item : std::span(items, count)) converted.push_back(convert(item));
  return converted;
}

std::function<void(const void*)> check_of(latentops_hook hook) {
  if (hook.call == nullptr) return {};
  return [hook](const void* args) { call(hook, args); };
}

Kernel kernel_of(latentops_hook run, latentops_hook bytes = {}) {
  Kernel kernel;
  if (run.call != nullptr)
    kernel.run = [run](const void* args, const Context& context) { call(run, args, context); };
  if (bytes.call != nullptr) {
    kernel.workspace_size = [bytes](const void* args, const Context& context) {
      return static_cast<size_t>(call(bytes, args, context).size);
    };
  }
  return kernel;
}

// Kernels for a device that this build lacks are left out.
Pass pass_of(const latentops_pass& given) {
  Pass pass{.reference = kernel_of(given.reference)};
  for (const latentops_kernel& one :
       each(given.kernels, given.kernel_count, [](auto same) { return same; })) {
    const Kernel kernel = kernel_of(one.run, one.workspace_size);
    if (one.device == LATENTOPS_CPU) pass.backends.push_back({DeviceType::cpu, kernel});
#ifdef LATENTOPS_HAS_CUDA
    if (one.device == LATENTOPS_CUDA) pass.backends.push_back({DeviceType::cuda, kernel});
#endif
  }
  if (given.cost.call != nullptr)
    pass.cost = [hook = given.cost](const void* args) { return call(hook, args).cost; };
  return pass;
}

OutputRule::Axis axis_of(const latentops_axis& given) {
  if (given.compute.call == nullptr) return {given.argument, given.axis};
  const auto compute = [hook = given.compute](const void* args) { return call(hook, args).size; };
  return {given.argument, given.axis, compute, given.reads_only_widths != 0, given.adds != 0};
}

Argument argument_of(const latentops_argument& given) {
  const auto has = [&](uint32_t flag) { return (given.flags & flag) != 0; };
  Argument argument{
      .name = std::string(text_at(given.name)),
      .role = Role{given.role},
      .offset = given.offset,
      .types = each(given.types, given.type_count, [](int32_t type) { return DType{type}; }),
      .optional = has(LATENTOPS_OPTIONAL),
      .choices =
          each(given.choices, given.choice_count,
               [](latentops_choice choice) { return Choice{text_at(choice.name), choice.value}; }),
      .numbered = has(LATENTOPS_NUMBERED),
      .autocast = Autocast{given.autocast},
      .is_differentiated = has(LATENTOPS_DIFFERENTIATED),
      .is_saved = has(LATENTOPS_SAVED)};
  if (argument.role == Role::output)
    argument.rule = {given.like, DType{given.dtype}, each(given.axes, given.axis_count, axis_of),
                     given.only_if};
  return argument;
}

Tile tile_of(const latentops_tile& given) {
  return {std::string(text_at(given.name)), given.standard,
          each(given.candidates, given.candidate_count, [](int64_t size) { return size; }),
          given.changes_bits != 0};
}

Declaration declaration_of(const latentops_operator& given) {
  require(given.args_size % alignof(Tensor) == 0, "args_size", "the size of a struct",
          given.args_size);
  return {.name = std::string(text_at(given.name)),
          .arguments = each(given.arguments, given.argument_count, argument_of),
          .defaults = each(static_cast<const std::byte*>(given.defaults), given.args_size,
                           [](std::byte same) { return same; }),
          .check = check_of(given.check),
          .check_indices = check_of(given.check_indices),
          .forward = pass_of(given.forward),
          .backward = pass_of(given.backward),
          .tiles = each(given.tiles, given.tile_count, tile_of),
          .fp64_by_reference = given.fp64_by_reference != 0,
          .patterns = each(given.patterns, given.pattern_count,
                           [](const char* one) { return std::string(text_at(one)); })};
}

}  // namespace

Plugin adapt(const latentops_plugin_info* info) {
  require(info != nullptr, "latentops_plugin()", "a description", "NULL");
  require(info->abi >= 1 && info->abi <= LATENTOPS_PLUGIN_ABI, "ABI version",
          text("1 to ", int{LATENTOPS_PLUGIN_ABI}, ", as in latentops ", version()), info->abi);
  if (info->error != nullptr)
    throw Error(ErrorKind::value, "declaring its operators failed: " + printable(info->error));
  require(!text_at(info->name).empty(), "its name", "some text", "none");
  Plugin plugin{printable(info->name), each(info->operators, info->operator_count, declaration_of)};
  const bool has_descriptions = info->abi >= 2 && info->descriptions != nullptr;
  const bool has_rules = info->abi >= 3 && info->declines != nullptr;
  for (size_t i = 0; i < plugin.operators.size(); ++i) {
    cuda::put_on_queues("a plug-in", plugin.operators[i]);
    if (has_descriptions && info->descriptions[i] != nullptr)
      plugin.operators[i].description = info->descriptions[i];
    if (!has_rules || info->declines[i].call == nullptr) continue;
    plugin.operators[i].declines = [hook = info->declines[i]](const void* args, const Site& site) {
      return call(hook, args, {}, site).reason;
    };
  }
  return plugin;
}

}  // namespace latentops
