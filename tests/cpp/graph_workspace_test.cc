// The kernels' workspace in a graph: shared by runs, apart in threads, and freed with the program.
#include <latch>
#include <optional>
#include <thread>

#include "graph/workspace.h"
#include "graph_support.h"
#include "latentops/plugin.h"
#include "plugins/adapt.h"

namespace latentops::test {
namespace {

struct Probe {
  static constexpr std::string_view kName = "workspace_probe";

  Tensor x{};
  int64_t bytes = 0;
  Tensor out{};
};

// What the probe's kernel does with its workspace, in this thread.
thread_local std::function<void(std::span<std::byte>)> in_kernel;

Declaration declare_probe() {
  Schema<Probe> schema;
  schema.input("x", schema.args.x, {DType::fp32});
  schema.option("bytes", schema.args.bytes);
  schema.output("out", schema.args.out, schema.args.x);
  schema.kernel(
      DeviceType::cpu, [](const Probe&, const Context& context) { in_kernel(context.workspace); },
      [](const Probe& args, const Context&) { return static_cast<size_t>(args.bytes); });
  return schema.finish();
}

// Two runs, each of which asks for so many bytes.
graph::Program program_that_needs(int64_t bytes) {
  static const Exported exported("probes", {declare_probe});
  register_plugin(adapt(&exported.info()), true);
  Graph graph;
  Value value = graph.input({DType::fp32, {1}});
  for (int run = 0; run < 2; ++run)
    value = graph.call(Probe::kName, {{"x", value}, {"bytes", bytes}})[0];
  graph.output(value);
  return {graph, {}};
}

void call(const graph::Program& program, const std::function<void(std::span<std::byte>)>& body) {
  in_kernel = body;
  std::array<float, 2> values{};
  program(std::array{Tensor(values.data(), DType::fp32, {1})},
          std::array{Tensor(&values[1], DType::fp32, {1})});
}

// The bytes of all the kept workspaces, if there are at most eight.
size_t kept_bytes() {
  std::array<graph::Workspace, 8> borrowed;
  size_t bytes = 0;
  for (graph::Workspace& each : borrowed) bytes += each.of_size(0, "test").size();
  return bytes;
}

constexpr int64_t kProbeBytes = 1 << 16;

TEST(GraphWorkspace, IsSharedByRunsAndCalls) {
  const graph::Program program = program_that_needs(kProbeBytes);
  for (int i = 0; i < 3; ++i)
    call(program, [](auto workspace) { workspace[kProbeBytes - 1] = {}; });
  EXPECT_EQ(kept_bytes(), kProbeBytes);
}

TEST(GraphWorkspace, IsEachThreadsOwnAndIsFreedWithTheProgram) {
  std::optional program = program_that_needs(kProbeBytes);
  std::latch all_inside(3);
  std::latch all_returned(3);
  std::latch may_end(1);
  const auto work = [&](std::byte mark) {
    bool is_first_run = true;
    call(*program, [&](auto workspace) {
      std::ranges::fill(workspace, mark);
      if (std::exchange(is_first_run, false)) all_inside.arrive_and_wait();
      EXPECT_EQ(std::ranges::count(workspace, mark), kProbeBytes);
    });
    all_returned.count_down();
    may_end.wait();
  };
  const std::array threads = {std::jthread(work, std::byte{1}), std::jthread(work, std::byte{2}),
                              std::jthread(work, std::byte{3})};
  all_returned.wait();
  EXPECT_EQ(kept_bytes(), 3 * kProbeBytes);
  program.reset();
  EXPECT_EQ(kept_bytes(), 0);
  may_end.count_down();
}

TEST(GraphWorkspace, ShrinksToTheProgramsThatAreLeftEvenIfOneIsRunning) {
  std::optional large = program_that_needs(kProbeBytes);
  const graph::Program small = program_that_needs(64);
  call(*large, [](auto) {});
  call(small, [&](auto workspace) {
    large.reset();
    std::ranges::fill(workspace, std::byte{1});
  });
  EXPECT_EQ(kept_bytes(), 64);
}

TEST(GraphWorkspace, SaysWhatItCouldNotAllocate) {
  const auto message = [](const std::function<void()>& allocate) -> std::string {
    try {
      allocate();
    } catch (const std::bad_alloc& error) {
      return error.what();
    }
    return "no error";
  };
  constexpr int64_t kTooMany = int64_t{1} << 57;
  EXPECT_EQ(message([] { call(program_that_needs(kTooMany), [](auto) {}); }),
            "[workspace_probe] workspace: could not allocate 144115188075855872 bytes");
  EXPECT_EQ(message([] { graph::allocate_pages(kTooMany); }),
            "[graph] intermediate values: could not allocate 144115188075855872 bytes");
}

}  // namespace
}  // namespace latentops::test
