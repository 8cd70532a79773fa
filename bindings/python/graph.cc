#include "graph.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "gil.h"
#include "latentops/check.h"
#include "latentops/graph_passes.h"
#include "latentops/graph_program.h"
#include "tensors.h"

namespace latentops::python {
namespace {

using graph::Node;
using graph::Operand;
using graph::Value;
using Sizes = std::vector<int64_t>;

// A graph, with what its passes were told and have found.
struct Graph : graph::Graph {
  graph::Options options{};
  graph::Report report{};
};

// In Python a value is its number, and as an operand a tuple of that alone.
Operand to_operand(nb::handle given) {
  if (given.is_none()) return {};
  if (nb::isinstance<nb::tuple>(given)) return Value{nb::cast<int32_t>(given[0])};
  if (nb::isinstance<nb::str>(given)) return nb::cast<std::string>(given);
  if (nb::isinstance<nb::bool_>(given)) return int64_t{nb::cast<bool>(given) ? 1 : 0};
  if (int64_t integer = 0; nb::isinstance<nb::int_>(given) && nb::try_cast(given, integer))
    return integer;
  return nb::cast<double>(given);
}

struct FromOperand {
  nb::object operator()(std::monostate /*absent*/) const { return nb::none(); }
  nb::object operator()(Value value) const { return nb::make_tuple(static_cast<int32_t>(value)); }
  nb::object operator()(const auto& plain) const { return nb::cast(plain); }
};

std::vector<int32_t> numbers(const std::vector<Value>& values) {
  std::vector<int32_t> all(values.size());
  std::ranges::transform(values, all.begin(),
                         [](Value value) { return static_cast<int32_t>(value); });
  return all;
}

std::vector<Value> values(const std::vector<int32_t>& numbers) {
  std::vector<Value> all(numbers.size());
  std::ranges::transform(numbers, all.begin(), [](int32_t number) { return Value{number}; });
  return all;
}

TensorSpec to_spec(const std::string& dtype, const Sizes& shape) {
  if (type_with_long_name(dtype) == DType::none || shape.size() > kMaxRank) return {};
  return {type_with_long_name(dtype), Dims(shape)};
}

std::vector<int32_t> add_operator(Graph& graph, std::string_view op, const nb::dict& arguments,
                                  bool is_offer) {
  graph::NamedOperands named;
  for (const auto& [name, value] : arguments)
    named.emplace_back(nb::cast<std::string>(name), to_operand(value));
  return numbers(is_offer ? graph.offer(op, named) : graph.call(op, named));
}

std::vector<int32_t> add_host(Graph& graph, const std::string& name, const nb::list& operands,
                              const std::vector<std::pair<std::string, Sizes>>& results,
                              const std::vector<int32_t>& written,
                              const std::vector<int32_t>& viewed, bool has_effects,
                              bool reads_data) {
  graph::HostStep step{.name = name,
                       .written = values(written),
                       .viewed = values(viewed),
                       .has_effects = has_effects,
                       .reads_data = reads_data};
  for (const nb::handle operand : operands) step.operands.push_back(to_operand(operand));
  for (const auto& [dtype, shape] : results) step.results.push_back(to_spec(dtype, shape));
  return numbers(graph.host(std::move(step)));
}

nb::list describe_nodes(const Graph& graph) {
  nb::list all;
  for (const Node& node : graph.nodes) {
    nb::list operands;
    for (const Operand& operand : node.operands)
      operands.append(std::visit(FromOperand{}, operand));
    all.append(nb::make_tuple(static_cast<int>(node.kind), node.name, operands,
                              numbers(node.results), numbers(node.written),
                              static_cast<int>(node.stage), node.run, node.label));
  }
  return all;
}

nb::tuple describe_value(const Graph& graph, int32_t number) {
  const auto& [spec, stage, offset] = graph[Value{number}];
  return nb::make_tuple(name_of(spec.dtype), Sizes(spec.shape.begin(), spec.shape.end()), offset);
}

Graph optimized(Graph graph, bool force, bool host_compiles,
                const std::vector<std::string>& excluded, const std::vector<std::string>& names,
                const std::vector<std::vector<std::string>>& earlier_misses) {
  const std::vector<graph::Pass> known = graph::standard_passes();
  std::vector<graph::Pass> passes;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(known, name, &graph::Pass::name);
    require(found != known.end(), "[optimize] passes",
            one_of(known, [](const graph::Pass& pass) { return pass.name; }), in_quotes(name));
    passes.push_back(*found);
  }
  graph.options = {force, host_compiles, excluded};
  graph.report = graph::optimize(graph, graph.options, passes);
  for (const auto& miss : earlier_misses)
    graph.report.near_misses.push_back({miss.at(0), miss.at(1), miss.at(2)});
  return graph;
}

Graph resized(const Graph& graph, const std::vector<std::pair<int32_t, Sizes>>& given) {
  graph::Shapes shapes;
  for (const auto& [value, shape] : given) shapes.emplace_back(Value{value}, Dims(shape));
  return {graph::resized(graph, shapes, graph.options), graph.options, graph.report};
}

nb::dict describe_report(const Graph& graph) {
  graph::Report report = graph.report;
  graph::count(graph, report);
  nb::list misses;
  for (const auto& [op, where, reason] : report.near_misses)
    misses.append(nb::make_tuple(op, where, reason));
  nb::dict fields;
  fields["replaced"] = report.replaced;
  fields["near_misses"] = misses;
  fields["transposes_cancelled"] = report.transposes_cancelled;
  fields["folded"] = report.folded;
  fields["operators"] = report.operators;
  fields["native_calls"] = report.native_calls;
  fields["bytes_before"] = report.bytes_before;
  fields["bytes_after"] = report.bytes_after;
  fields["text"] = to_text(report);
  fields["graphviz"] = to_graphviz(graph);
  return fields;
}

// The arena comes first, and may be None.
void call_run(const graph::Run& run, const nb::args& objects) {
  require(objects.size() > 1, "[graph] tensors", "an arena and an input", objects.size());
  std::vector<Tensor> tensors(objects.size());
  std::vector<Viewed> kept;
  for (size_t i = 0; i < objects.size(); ++i) {
    try {
      if (i > 0 || !objects[i].is_none())
        kept.push_back(view_tensor(objects[i], objects[1], tensors[i]));
    } catch (const Unusable& why) {
      refuse(why.kind, "[graph] tensors", why.expected.empty() ? "a plain tensor" : why.expected,
             why.got);
    }
  }
  const Device device = tensors[1].device;
  Context context;
  if (device.type == DeviceType::cuda) {
    const nb::object stream = streams_module().attr("current")(objects[1], device.index);
    context.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(stream));
  } else if (kept.back().torch != nullptr) {
    context = kept.back().torch->context();
  }
  const std::span arena(static_cast<std::byte*>(tensors[0].data),
                        tensors[0] ? tensors[0].elements() * size_of(tensors[0].dtype) : 0);
  const Interruptible interruptible(has_signal_handler_raised);
  without_gil([&] { run(std::span(tensors).subspan(1), arena, context); });
}

nb::object new_pages(size_t bytes) {
  using Pages = std::shared_ptr<std::byte>;
  auto pages = std::make_unique<Pages>(graph::allocate_pages(bytes));
  std::byte* const data = pages->get();
  const nb::capsule owner(pages.release(),
                          [](void* held) noexcept { delete static_cast<Pages*>(held); });
  return nb::ndarray<nb::numpy, uint8_t>(data, {bytes}, owner).cast();
}

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(
          "__init__",
          [](Graph* graph, std::optional<int32_t> gpu) {
            new (graph) Graph{graph::Graph(gpu ? Device{DeviceType::cuda, *gpu} : Device{})};
          },
          nb::arg().none())
      .def("input",
           [](Graph& graph, const std::string& dtype, const Sizes& shape, int stage) {
             return static_cast<int32_t>(graph.input(to_spec(dtype, shape), graph::Stage{stage}));
           })
      .def("output", [](Graph& graph, int32_t value) { graph.output(Value{value}); })
      .def("operator", add_operator)
      .def("host", add_host)
      .def("permute",
           [](Graph& graph, int32_t x, const Sizes& axes) {
             return static_cast<int32_t>(graph.permute(Value{x}, Dims(axes)));
           })
      .def("slice",
           [](Graph& graph, int32_t x, int axis, int64_t begin, int64_t end) {
             return static_cast<int32_t>(graph.slice(Value{x}, axis, begin, end));
           })
      .def("reshape",
           [](Graph& graph, int32_t x, const Sizes& shape) {
             return static_cast<int32_t>(graph.reshape(Value{x}, Dims(shape)));
           })
      .def("label",
           [](Graph& graph, const std::string& label) {
             if (!graph.nodes.empty()) graph.nodes.back().label = label;
           })
      .def("optimized", optimized)
      .def("resized", resized)
      .def("decisions_hold", [](const Graph& graph) { return graph::decisions_hold(graph); })
      .def("report", describe_report)
      .def("nodes", describe_nodes)
      .def("value", describe_value)
      .def("outputs", [](const Graph& graph) { return numbers(graph.outputs); })
      .def_rw("inputs_may_overlap", &Graph::inputs_may_overlap)
      .def_ro("arena_size", &Graph::arena_size);

  nb::class_<graph::Run>(module, "Run")
      .def(nb::init<const Graph&, size_t>())
      .def("inputs", [](const graph::Run& run) { return numbers(run.inputs()); })
      .def("results", [](const graph::Run& run) { return numbers(run.results()); })
      .def("__call__", call_run);

  nb::list names;
  for (const graph::Pass& pass : graph::standard_passes()) names.append(pass.name);
  module.attr("PASSES") = nb::tuple(names);
  module.def("new_pages", new_pages);
}

}  // namespace latentops::python
