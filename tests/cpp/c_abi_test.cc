#include <cmath>
#include <cstddef>
#include <thread>

#include <algorithm>

#include "latentops/plugin_abi.h"
#include "write_case.h"

namespace latentops::test {
namespace {

latentops_tensor c_view(const Tensor& tensor) {
  return {tensor.data,
          static_cast<int32_t>(tensor.dtype),
          tensor.rank(),
          tensor.shape.begin(),
          tensor.strides.begin(),
          LATENTOPS_CPU,
          0,
          0};
}

class CAbi : public testing::Test {
 protected:
  latentops_status call(const latentops_context* context = nullptr) {
    return latentops_call(kOp, args_.data(), args_.size(), context);
  }

  void expect_refused(latentops_status status, const std::string& message) {
    EXPECT_EQ(call(), status);
    EXPECT_TRUE(
        std::string(latentops_last_error()).starts_with("[kv_rmsnorm_rope_cache] " + message))
        << latentops_last_error();
    write_.expect_untouched();
  }

  static constexpr const char* kOp = "kv_rmsnorm_rope_cache";
  Random random_{5};
  WriteCase write_{{.mode = CacheMode::pa_nz}, random_};
  latentops_tensor kv_ = c_view(write_.kv);
  latentops_tensor gamma_ = c_view(write_.gamma);
  latentops_tensor cos_ = c_view(write_.cos);
  latentops_tensor sin_ = c_view(write_.sin);
  latentops_tensor index_ = c_view(write_.index);
  latentops_tensor key_ = c_view(write_.key.cache);
  latentops_tensor latent_ = c_view(write_.latent.cache);
  std::vector<latentops_arg> args_ = {latentops_text_arg("cache_mode", "pa_nz"),
                                      latentops_tensor_arg("kv", &kv_),
                                      latentops_tensor_arg("gamma", &gamma_),
                                      latentops_tensor_arg("cos", &cos_),
                                      latentops_tensor_arg("sin", &sin_),
                                      latentops_tensor_arg("index", &index_),
                                      latentops_tensor_arg("c_kv_cache", &latent_),
                                      latentops_tensor_arg("k_cache", &key_),
                                      latentops_tensor_arg("v", nullptr)};
};

TEST_F(CAbi, RunsWithNamedArgumentsAndDefaults) {
  kv_.strides = nullptr;
  ASSERT_EQ(call(), LATENTOPS_OK) << latentops_last_error();
  write_.check();
}

TEST_F(CAbi, TellsOutputAndWorkspaceSizes) {
  latentops_tensor_spec spec;
  ASSERT_EQ(latentops_output_spec(kOp, args_.data(), args_.size(), "c_kv", &spec), LATENTOPS_OK);
  EXPECT_EQ(spec.dtype, LATENTOPS_NONE);
  args_.push_back(latentops_integer_arg("is_output_kv", 1));
  ASSERT_EQ(latentops_output_spec(kOp, args_.data(), args_.size(), "c_kv", &spec), LATENTOPS_OK);
  EXPECT_EQ(spec.dtype, LATENTOPS_BF16);
  EXPECT_EQ(Dims(std::span(spec.shape, spec.rank)), (Dims{1, 1, 8, 512}));
  EXPECT_EQ(latentops_output_spec(kOp, args_.data(), args_.size(), "kv", &spec),
            LATENTOPS_VALUE_ERROR);

  args_.back() = latentops_real_arg("epsilon", write_.epsilon = 0.25);
  args_.front() = latentops_integer_arg("cache_mode", 3);
  latentops_context context{};
  EXPECT_EQ(call(&context), LATENTOPS_VALUE_ERROR);
  context.size = sizeof context;
  ASSERT_EQ(
      latentops_workspace_size(kOp, args_.data(), args_.size(), &context, &context.workspace_size),
      LATENTOPS_OK);
  const Array workspace(DType::int8, {static_cast<int64_t>(context.workspace_size)});
  context.workspace = workspace.data;
  ASSERT_EQ(call(&context), LATENTOPS_OK) << latentops_last_error();
  write_.check();
}

TEST_F(CAbi, TakesALaterContextWhoseNewFieldsAreZero) {
  struct {
    latentops_context known;
    int64_t added;
  } later{};
  later.known.size = sizeof later;
  later.added = 1;
  EXPECT_EQ(call(&later.known), LATENTOPS_VALUE_ERROR);
  write_.expect_untouched();
  later.added = 0;
  EXPECT_EQ(call(&later.known), LATENTOPS_OK) << latentops_last_error();
}

TEST_F(CAbi, RefusesBadTensors) {
  const latentops_tensor good = key_;
  const auto spoil = [&](latentops_status status, const std::string& message,
                         const std::function<void()>& change) {
    change();
    expect_refused(status, "k_cache: expected " + message);
    key_ = good;
  };
  const Dims huge = {int64_t{1} << 40, int64_t{1} << 40, 1, 64};
  spoil(LATENTOPS_VALUE_ERROR, "sizes that are not negative",
        [&] { key_.shape = huge.begin(), key_.strides = nullptr; });
  spoil(LATENTOPS_VALUE_ERROR, "0 to 8 axes, got 9", [&] { key_.rank = 9; });
  spoil(LATENTOPS_VALUE_ERROR, "0 to 8 axes, got -1", [&] { key_.rank = -1; });
  spoil(LATENTOPS_VALUE_ERROR, "a shape, got NULL", [&] { key_.shape = nullptr; });
  spoil(LATENTOPS_VALUE_ERROR, "flags of 0", [&] { key_.flags = 2; });
  spoil(LATENTOPS_VALUE_ERROR, "a writable tensor", [&] { key_.flags = LATENTOPS_READ_ONLY; });
  spoil(LATENTOPS_VALUE_ERROR, "an address that is a multiple of 2",
        [&] { key_.data = write_.key.cache.address(0) + 1; });
  spoil(LATENTOPS_TYPE_ERROR, "a tensor of fp16", [&] { key_.dtype = 99; });
  spoil(LATENTOPS_TYPE_ERROR, "a dtype", [&] { key_.dtype = LATENTOPS_NONE; });
  spoil(LATENTOPS_TYPE_ERROR, "device cpu", [&] { key_.device = LATENTOPS_CUDA; });
  write_.index.set(7, 64);
  expect_refused(LATENTOPS_INDEX_ERROR,
                 "index: expected values below 64, the cache's slots, got 64 at position 7");
}

TEST_F(CAbi, RefusesBadArguments) {
  const auto with = [&](latentops_arg extra, latentops_status status, const std::string& message) {
    args_.push_back(extra);
    expect_refused(status, message);
    args_.pop_back();
  };
  with(latentops_real_arg("eps", 1), LATENTOPS_VALUE_ERROR, "argument: expected kv, gamma,");
  with(latentops_tensor_arg("kv", &kv_), LATENTOPS_VALUE_ERROR, "kv: expected one value, got two");
  with(latentops_real_arg("epsilon", NAN), LATENTOPS_VALUE_ERROR, "epsilon: expected a finite");
  with(latentops_tensor_arg("epsilon", &kv_), LATENTOPS_TYPE_ERROR, "epsilon: expected a number");
  with(latentops_integer_arg("c_kv_scale", 1), LATENTOPS_TYPE_ERROR,
       "c_kv_scale: expected a tensor");
  with(latentops_integer_arg("is_output_kv", 2), LATENTOPS_VALUE_ERROR,
       "is_output_kv: expected true");
  with({"rope", 17, {}}, LATENTOPS_TYPE_ERROR, "rope: expected");
  args_.erase(args_.begin() + 2);
  expect_refused(LATENTOPS_TYPE_ERROR,
                 "gamma: expected a tensor of fp16, bf16 or fp32, got no tensor");
}

TEST_F(CAbi, RefusesNullPointers) {
  EXPECT_EQ(latentops_call(nullptr, nullptr, 0, nullptr), LATENTOPS_VALUE_ERROR);
  EXPECT_EQ(latentops_call("no_such_op", nullptr, 0, nullptr), LATENTOPS_VALUE_ERROR);
  EXPECT_EQ(latentops_call(kOp, nullptr, 1, nullptr), LATENTOPS_VALUE_ERROR);
  EXPECT_EQ(latentops_workspace_size(kOp, args_.data(), args_.size(), nullptr, nullptr),
            LATENTOPS_VALUE_ERROR);
  EXPECT_EQ(latentops_set_max_isa(nullptr), LATENTOPS_VALUE_ERROR);
  EXPECT_EQ(latentops_isa(nullptr), LATENTOPS_VALUE_ERROR);
  args_.front().value.text = nullptr;
  EXPECT_EQ(call(), LATENTOPS_VALUE_ERROR);
  args_.front().name = nullptr;
  EXPECT_EQ(call(), LATENTOPS_VALUE_ERROR);
}

TEST_F(CAbi, KeepsAMessageForEachThread) {
  ASSERT_EQ(latentops_set_num_threads(-1), LATENTOPS_VALUE_ERROR);
  std::thread([] { EXPECT_EQ(latentops_set_streaming("often"), LATENTOPS_VALUE_ERROR); }).join();
  EXPECT_TRUE(std::string(latentops_last_error()).starts_with("[set_num_threads]"));
}

TEST_F(CAbi, TakesACacheAsArgumentsWithAPrefix) {
  const Array rows(DType::uint8, {2, 4, 140});
  const Array values = Array(DType::fp32, {1, 132}).fill(3);
  const Array slot = indices({5});
  const Array latent(DType::fp16, {1, 128});
  const Array rope(DType::fp16, {1, 4});
  const std::array views = {c_view(rows), c_view(slot), c_view(values), c_view(latent),
                            c_view(rope)};
  std::vector<latentops_arg> args = {latentops_tensor_arg("cache_latent", views.data()),
                                     latentops_integer_arg("cache_latent_dim", 128),
                                     latentops_text_arg("cache_format", "fp8_ds_mla"),
                                     latentops_tensor_arg("slots", &views[1]),
                                     latentops_tensor_arg("kv", &views[2])};
  ASSERT_EQ(latentops_call("cache_write", args.data(), args.size(), nullptr), LATENTOPS_OK);

  args.back() = latentops_text_arg("dtype", "fp16");
  latentops_tensor_spec spec{};
  ASSERT_EQ(latentops_output_spec("cache_read", args.data(), args.size(), "rope", &spec),
            LATENTOPS_OK);
  EXPECT_EQ(spec.dtype, LATENTOPS_FP16);
  EXPECT_EQ(Dims(std::span(spec.shape, spec.rank)), rope.shape);
  args.push_back(latentops_tensor_arg("latent", &views[3]));
  args.push_back(latentops_tensor_arg("rope", &views[4]));
  ASSERT_EQ(latentops_call("cache_read", args.data(), args.size(), nullptr), LATENTOPS_OK);
  EXPECT_EQ(latent.row(0), std::vector(128, 3.0));
  EXPECT_EQ(rope.row(0), std::vector(4, 3.0));
}

TEST_F(CAbi, ListsOperatorsAndTheirArguments) {
  std::vector<std::string> names;
  const char* name = nullptr;
  while (latentops_operator_at(names.size(), &name) == LATENTOPS_OK && name != nullptr)
    names.emplace_back(name);
  for (const char* op :
       {"attention", "cache_copy", "cache_read", "cache_write", "indexer_cache_write", kOp,
        "lightning_indexer", "merge_attention", "mla_attention", "norm_rope_reshape", "rms_norm",
        "rms_norm_backward", "rope", "rope_backward", "sigmoid", "sigmoid_backward",
        "sparse_mla_attention"}) {
    EXPECT_EQ(std::ranges::count(names, op), 1) << op;
  }
  int32_t role = -1;
  ASSERT_EQ(latentops_argument_at("rms_norm", 3, &name, &role), LATENTOPS_OK);
  EXPECT_STREQ(name, "out");
  EXPECT_EQ(role, LATENTOPS_ROLE_OUTPUT);
  ASSERT_EQ(latentops_argument_at("rms_norm", 4, &name, &role), LATENTOPS_OK);
  EXPECT_EQ(name, nullptr);
}

// Compiled programs depend on these.
static_assert(sizeof(latentops_tensor) == 48 && offsetof(latentops_tensor, flags) == 40);
static_assert(sizeof(latentops_arg) == 24 && offsetof(latentops_arg, value) == 16);
static_assert(offsetof(latentops_context, reference) == 44 && sizeof(latentops_tensor_spec) == 72);
static_assert(sizeof(latentops_view) == 168 && sizeof(latentops_argument) == 96 &&
              sizeof(latentops_operator) == 208 && offsetof(latentops_frame, message) == 84);

}  // namespace
}  // namespace latentops::test
