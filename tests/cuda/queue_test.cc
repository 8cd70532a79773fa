// Streams, graphs, devices and workspaces.
#include <latentops/latentops.h>

#include "cuda/clock.h"
#include "differences.h"
#include "latentops/graph_passes.h"
#include "latentops/graph_program.h"
#include "latentops/profile.h"
#include "small_calls.h"

namespace latentops::test {
namespace {

class Queue : public OnGpu {
 protected:
  // Its contexts may be long, and it has query lengths. So it takes three launches and a workspace.
  MlaAttentionArgs decode() const { return attention_over(pages_, lengths_, ones_); }

  // Captures the call, lets `change` alter its tensors on the host, and replays it with those.
  static void replay(const DeviceCall& call, const std::function<void()>& change) {
    replay(call, [&] { call.launch(); }, change);
  }

  static void replay(const DeviceCall& call, const std::function<void()>& launch,
                     const std::function<void()>& change) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    must(cudaStreamBeginCapture(call.stream(), cudaStreamCaptureModeGlobal));
    EXPECT_NO_THROW(launch());
    must(cudaStreamEndCapture(call.stream(), &graph));
    must(cudaGraphInstantiate(&runnable, graph, 0));
    change();
    call.upload();
    must(cudaGraphLaunch(runnable, call.stream()));
    call.download();
    must(cudaGraphExecDestroy(runnable));
    must(cudaGraphDestroy(graph));
  }

  Array pages_ = Array(DType::int32, {2, 400}).fill([](int64_t i) { return i < 400 ? 0 : 2; });
  Array lengths_ = indices({1, 1});
  Array ones_ = indices({1, 1});
};

TEST_F(Queue, AMarkIsPassedOnceItsStreamHasRun) {
  const DeviceCall call(decode());
  call.launch();
  const std::function<bool()> has_passed = cuda::mark_stream(0, call.stream());
#ifdef LATENTOPS_EMULATED_CUDA  // where a stream runs as late as it may
  EXPECT_FALSE(has_passed());
#endif
  call.download();
  EXPECT_TRUE(has_passed());
  replay(
      call,
      [&] {
        call.launch();
        EXPECT_FALSE(cuda::mark_stream(0, call.stream()));
      },
      [] {});
}

TEST_F(Queue, AGraphOfAttentionFollowsLaterLengths) {
  for (const bool has_workspace : {true, false}) {
    lengths_.fill(1);
    DeviceCall call(decode());
    if (!has_workspace) call.context.workspace = {};
    replay(call, [&] { lengths_.fill(700); });
    EXPECT_EQ(first_column(out_), (Values{1.5, 5.5}));
    out_.reset();
  }
}

TEST_F(Queue, AProfileTimesCallsOnTheirStreamAndLeavesCapturesAlone) {
  const DeviceCall call(decode());
  const Profile profile;
  call.launch();
  call.launch();
  replay(call, [] {});
  const std::vector<ProfiledCall> calls = profile.calls();
  ASSERT_EQ(calls.size(), 2);
  for (const ProfiledCall& each : calls) {
    EXPECT_EQ(each.kernel, "cuda");
    EXPECT_EQ(each.lane, reinterpret_cast<intptr_t>(call.stream()));
    EXPECT_GT(each.seconds, 0);
    EXPECT_GT(each.share(), 0);
  }
  EXPECT_GT(calls[1].start, calls[0].start);
}

TEST_F(Queue, AGraphOfAWriteFollowsLaterSlots) {
  const Array kv = Array(DType::bf16, {1, 2 * kWidth}).fill(9);
  const Array slots = indices({0});
  replay(DeviceCall(CacheWriteArgs{.cache = cache_, .kv = kv, .slots = slots}),
         [&] { slots.fill(4); });
  EXPECT_EQ(first_column(rows_), (Values{1, 2, 3, 4, 9, 6}));
}

TEST_F(Queue, AnOptimisedGraphIsCapturedWhole) {
  const Array x = numbered({2, kWidth});
  const Array y(x.dtype, x.shape);
  DeviceCall call(SigmoidArgs{x, y});  // for its copies of the two tensors
  graph::Graph steps({DeviceType::cuda, 0});
  graph::Value value = steps.input({x.dtype, x.shape});
  for (const char* op : {"layer_norm", "gelu", "sigmoid"})
    value = steps.offer(op, {{"x", value}})[0];
  steps.output(value);
  const graph::Report report = graph::optimize(steps);
  EXPECT_EQ(std::pair(report.operators, report.native_calls), std::pair(2, 1));
  const graph::Program program(steps, {});
  const DeviceMemory arena = device_memory(program.workspace_size());
  const Context context{.workspace = {arena.get(), program.workspace_size()},
                        .stream = call.stream()};
  replay(
      call, [&] { program({&call.tensor("x"), 1}, {&call.tensor("y"), 1}, context); },
      [&] { x.fill([](int64_t i) { return i % 2 == 0 ? 7 : 5; }); });
  const double gelu_of_one = (1 + std::erf(std::sqrt(0.5))) / 2;
  EXPECT_NEAR(y.get(kWidth), 1 / (1 + std::exp(-gelu_of_one)), 0x1p-8);
}

// A page of 2^26 rows leaves room for the scores of one token at a time.
TEST_F(Queue, AGraphOfTheIndexerTakesItsTokensInWaves) {
  const Tensor keys(rows_.data, rows_.dtype, {3, int64_t{1} << 26, 1}, {4 * kWidth, 0, 1});
  const Array q = numbered({2, 1, 1});
  const Array best(DType::int32, {2, 2});
  const Array pages = table(2, {0, 1});
  replay(DeviceCall(LightningIndexerArgs{
             q, Tensor(q.data, q.dtype, {2, 1}), keys, pages, lengths_, 2, {}, true, true, best}),
         [&] { lengths_.set(1, 40); });
  EXPECT_EQ((std::array{best.code(0), best.code(1), best.code(2), best.code(3)}),
            (std::array{0U, ~0U, 1U << 26, (1U << 26) + 1}));
}

TEST_F(Queue, RunsOnTheTensorsDeviceAndLeavesTheCurrentOne) {
  int count = 0;
  must(cudaGetDeviceCount(&count));
  lengths_.set(1, -1);
  const DeviceCall call(decode(), count - 1);
  call.launch();
  call.download();
  EXPECT_TRUE(refusal(ErrorKind::index, check_device_errors)
                  .ends_with("on cuda:" + std::to_string(count - 1)));
  int current = -1;
  must(cudaGetDevice(&current));
  EXPECT_EQ(current, 0);
  EXPECT_EQ(first_column(out_), (Values{1, 0}));
}

TEST_F(Queue, RowsPastFourAndEightGibAreFound) {
  constexpr int64_t kSlots = 7'456'768;
  const DeviceMemory memory = device_memory(kSlots * 1152);
  Tensor rows(memory.get(), DType::bf16, {kSlots, 1, 576});
  rows.device.type = DeviceType::cuda;
  const auto launch = [](const auto& args) { run_on_gpu(find_operator(args.kName), &args); };
  const std::vector<int64_t> slots = {3'728'271, 7'456'541};
  const Array far = indices(slots);
  const Tensor listed(far.data, far.dtype, {1, 2});
  launch(CacheWriteArgs{.cache = {.latent = rows}, .kv = numbered({2, 576}), .slots = far});
  for (const int64_t token : {0, 1}) {
    const Array row(DType::bf16, {576});
    must(cudaMemcpy(row.data, memory.get() + slots[token] * 1152, 1152, cudaMemcpyDeviceToHost));
    EXPECT_EQ(row.row(0), Values(576, token + 1));
  }

  const Array read(DType::fp32, {2, 576});
  launch(CacheReadArgs{
      {.latent = rows}, far, DType::fp32, read.slice(1, 0, 512), read.slice(1, 512, 576)});
  EXPECT_EQ(first_column(read), (Values{1, 2}));
  const Array q = Array(DType::bf16, {1, 1, 576}).fill(0);
  const Array out(DType::bf16, {1, 1, 512});
  launch(MlaAttentionArgs{q.slice(2, 0, 512),
                          q.slice(2, 512, 576),
                          {.latent = rows},
                          listed,
                          indices({2}),
                          1,
                          {},
                          true,
                          out,
                          Array(DType::fp32, {1, 1})});
  EXPECT_EQ(out.row(0), Values(512, 1.5));
  const Array best(DType::int32, {1, 1});
  launch(LightningIndexerArgs{numbered({1, 1, 128}),
                              numbered({1, 1}),
                              rows.slice(2, 0, 128),
                              listed,
                              indices({2}),
                              1,
                              {},
                              true,
                              true,
                              best});
  EXPECT_EQ(best.code(0), 7'456'541);
}

TEST_F(Queue, TheCAbiTakesAStream) {
  const Array gamma = Array(DType::bf16, {2 * kWidth}).fill(3);
  const Array normed(DType::bf16, rows_.shape);
  DeviceCall call(RmsNormArgs{.x = rows_, .gamma = gamma, .out = normed});
  std::vector<latentops_tensor> tensors;
  std::vector<latentops_arg> args;
  tensors.reserve(3);
  for (const char* name : {"x", "gamma", "out"}) {
    const Tensor& view = call.tensor(name);
    tensors.push_back({view.data, LATENTOPS_BF16, view.rank(), view.shape.begin(), nullptr,
                       LATENTOPS_CUDA, 0, 0});
    args.push_back(latentops_tensor_arg(name, &tensors.back()));
  }
  latentops_context context{};
  context.size = sizeof context;
  context.stream = call.stream();
  replay(
      call, [&] { EXPECT_EQ(latentops_call("rms_norm", args.data(), 3, &context), LATENTOPS_OK); },
      [&] { gamma.fill(4); });
  EXPECT_EQ(first_column(normed), Values(6, 4));
  EXPECT_EQ(latentops_check_device_errors(), LATENTOPS_OK);
  for (latentops_tensor& tensor : tensors) tensor.device_index = 1 << 20;
  EXPECT_EQ(latentops_call("rms_norm", args.data(), 3, &context), LATENTOPS_DEVICE_ERROR);
  EXPECT_STREQ(latentops_last_error(),
               "[rms_norm] CUDA failed at choosing the tensors' device: invalid device ordinal");
}

#ifdef LATENTOPS_EMULATED_CUDA
TEST_F(Queue, EveryRuntimeCallIsChecked) {
  DeviceCall call(decode(), 1);
  call.context.workspace = {};
  lengths_.set(0, -1);
  call.upload();
  int calls = 0;
  for (bool all_succeeded = false; !all_succeeded; ++calls) {
    emulator::fail_call_after(calls);
    std::string error = "none";
    try {
      call.launch();
      check_device_errors();
    } catch (const Error& thrown) {
      error = thrown.what();
    }
    all_succeeded = emulator::fail_call_after(-1);
    must(cudaSetDevice(0));
    EXPECT_NE(error.find(all_succeeded ? "seq_lens" : "CUDA failed at "), std::string::npos)
        << calls << ": " << error;
  }
  EXPECT_GT(calls, 12);
}
#endif

}  // namespace
}  // namespace latentops::test
