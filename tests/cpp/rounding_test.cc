// Every conversion gives exactly the nearest code, at each place where the answer changes.
#include <bit>
#include <cmath>
#include <cstring>

#include "latentops/numbers.h"
#include "write_case.h"

namespace latentops::test {
namespace {

uint32_t code_count(DType type) { return 1U << (8 * size_of(type)); }

// Each code's value, each tie between two codes, the floats beside those, and the extremes.
std::vector<float> edges(DType type) {
  std::vector<float> values = {INFINITY, -INFINITY, 3.4e38F, -3.4e38F, 3e9F,
                               -3e9F,    40000,     -40000,  1e-30F};
  for (const uint32_t nan : {0x7fc00000U, 0x7fffffffU, 0xffffffffU, 0x7f800001U})
    values.push_back(std::bit_cast<float>(nan));
  for (uint32_t code = 0; code < code_count(type); ++code) {
    const double value = decode(type, code);
    if (!std::isfinite(value) || (type == DType::bf16 && std::abs(value) < 0x1p-126)) continue;
    const auto tie = static_cast<float>(value + std::copysign(step_at(type, value) / 2, value));
    values.insert(values.end(), {static_cast<float>(value), tie, std::nextafter(tie, 0.0F),
                                 std::nextafter(tie, tie * INFINITY)});
  }
  values.resize((values.size() + 255) / 256 * 256);
  return values;
}

testing::AssertionResult is_nearest(DType type, float value, uint32_t code) {
  const bool stays_nan = std::isnan(value) && type != DType::int8;
  if (stays_nan ? std::isnan(decode(type, code)) : code == encode(type, value))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << name_of(type) << " of " << value << " is " << decode(type, code);
}

TEST(TestFormats, KnowTheirLandmarks) {
  EXPECT_EQ(decode(DType::fp16, 0x3c01), 1 + 0x1p-10);
  EXPECT_EQ(decode(DType::fp16, 0x8001), -0x1p-24);
  EXPECT_EQ(decode(DType::bf16, 0x4049), 3.140625);
  EXPECT_EQ(decode(DType::fp8_e4m3fn, 0x7e), 448);
  EXPECT_EQ(decode(DType::fp8_e4m3fn, 0x01), 0x1p-9);
  EXPECT_EQ(decode(DType::fp8_e5m2, 0x7c), INFINITY);
  EXPECT_EQ(encode(DType::fp16, 65520), 0x7c00U);
  EXPECT_EQ(encode(DType::fp8_e4m3fn, 17), 0x58U);
  EXPECT_EQ(encode(DType::fp8_e5m2, -INFINITY), 0xfbU);
  EXPECT_EQ(encode(DType::int8, -2.5), 0xfeU);
}

TEST(ScalarRounding, IsExact) {
  for (const DType type :
       {DType::fp16, DType::bf16, DType::int8, DType::fp8_e4m3fn, DType::fp8_e5m2}) {
    visit_stored(type, [&]<class T>(T stored) {
      for (uint32_t code = 0; code < code_count(type); ++code) {
        std::memcpy(&stored, &code, sizeof stored);
        const double expected = decode(type, code);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(to_float(stored))
                                         : to_float(stored) == expected)
            << code;
      }
      for (const float value : edges(type)) {
        uint32_t code = 0;
        stored = from_float<T>(value);
        std::memcpy(&code, &stored, sizeof stored);
        ASSERT_TRUE(is_nearest(type, value, code));
      }
    });
  }
}

using Rounding = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Rounding);

// 1 * cos - 0 * sin takes any fp32 value to the output's rounding.
TEST_P(Rounding, ToSixteenBitsIsExact) {
  for (const DType type : {DType::fp16, DType::bf16}) {
    const std::vector<float> values = edges(type);
    const Dims shape = {std::ssize(values) / 64, 64};
    const Array ones = Array(type, {64}).fill(1);
    const Array sin = Array(type, {64}).fill([](int64_t i) { return i < 32 ? 0.0 : -0.0; });
    const Array out(type, shape);
    run(rope,
        {Tensor(ones.data, type, shape, {0, 1}), Tensor(values.data(), DType::fp32, shape), sin,
         RopeStyle::halves, out},
        context());
    for (int64_t i = 0; i < out.elements(); ++i)
      ASSERT_TRUE(is_nearest(type, values[i], out.code(i)));
  }
}

// In the form with v, values go straight to the cache's encoding.
Array stored_through_v(const Tensor& values, DType stored, const Context& context) {
  Random random(0);
  WriteCase write({.type = values.dtype,
                   .latent_type = stored,
                   .length = values.shape[2],
                   .latent = 0,
                   .rotary = 0,
                   .pages = 1,
                   .page_size = 4,
                   .key_with_v = 1},
                  random);
  write.set_index({0, 1, 2, 3});
  Array cache(stored, {1, 4, 1, values.shape[3]});
  const Array one = Array(DType::fp32, {1}).fill(1);
  KvRmsNormRopeCacheArgs args = write.args();
  args.v = values;
  args.c_kv_cache = cache;
  args.c_kv_scale = size_of(stored) == 1 ? one : Array();
  args.c_kv_offset = {};
  run(kv_rmsnorm_rope_cache, args, context);
  return cache;
}

TEST_P(Rounding, ToEightBitsIsExact) {
  for (const DType type : kBytes) {
    const std::vector<float> values = edges(type);
    const Array cache = stored_through_v(
        Tensor(values.data(), DType::fp32, {1, 1, 4, std::ssize(values) / 4}), type, context());
    for (int64_t i = 0; i < cache.elements(); ++i)
      ASSERT_TRUE(is_nearest(type, values[i], cache.code(i)));
  }
}

TEST_P(Rounding, ReadsEverySixteenBitValue) {
  std::vector<uint16_t> codes(65536);
  for (size_t code = 0; code < codes.size(); ++code) codes[code] = static_cast<uint16_t>(code);
  for (const DType type : {DType::fp16, DType::bf16}) {
    const Tensor all(codes.data(), type, {1, 1, 4, 16384});
    const Array copied = stored_through_v(all, type, context());
    const Array narrowed = stored_through_v(all, DType::fp8_e5m2, context());
    for (uint32_t code = 0; code < 65536; ++code) {
      const auto value = static_cast<float>(decode(type, code));
      ASSERT_TRUE(copied.code(code) == code || (context().reference && std::isnan(value))) << code;
      ASSERT_TRUE(is_nearest(DType::fp8_e5m2, value, narrowed.code(code)));
    }
  }
}

}  // namespace
}  // namespace latentops::test
