// Tensors for small calls whose results are plain to see. Every value in slot s of the cache is
// s + 1, and queries are zeros, so attention gives the mean of the rows that it sees.
#pragma once

#include <vector>

#include "device.h"

namespace latentops::test {

class OnGpu : public testing::Test {
 protected:
  static constexpr int64_t kWidth = 16;  // of the latent, and of the rotary part

  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "this machine or build lacks cuda";
  }
  void TearDown() override { EXPECT_NO_THROW(check_device_errors()); }

  static Array table(int64_t rows, const std::vector<int64_t>& entries) {
    return Array(DType::int64, {rows, std::ssize(entries) / rows}).fill([&](int64_t i) {
      return static_cast<double>(entries[i]);
    });
  }

  // Row r is all r + 1.
  static Array numbered(const Dims& shape) {
    return Array(DType::bf16, shape).fill([&](int64_t i) {
      const int64_t row = i / shape[-1];
      return static_cast<double>(row + 1);
    });
  }

  static std::vector<double> first_column(const Array& array) {
    std::vector<double> values;
    for (int64_t i = 0; i < array.elements(); i += array.shape[-1]) values.push_back(array.get(i));
    return values;
  }

  // Returns the text of the IndexError that the call leads to, without its operator and device.
  template <class Args>
  static std::string fault_of(const Args& args) {
    const DeviceCall call(args);
    call.launch();
    call.download();
    const std::string text = refusal(ErrorKind::index, check_device_errors);
    const std::string prefix = "[" + std::string(Args::kName) + "] ";
    const bool is_framed = text.starts_with(prefix) && text.ends_with(" on cuda:0");
    return is_framed ? text.substr(prefix.size(), text.rfind(" on ") - prefix.size())
                     : "unframed: " + text;
  }

  // Two tokens.
  MlaAttentionArgs attention_over(const Array& block_table, const Array& seq_lens,
                                  const Array& query_lens = {}) const {
    return {zeros_, zeros_, cache_, block_table, seq_lens, 1, query_lens, false, out_, lse_};
  }

  Array rows_ = numbered({3, 2, 2 * kWidth});
  LatentCache cache_{.latent = rows_, .latent_dim = kWidth};
  Array zeros_ = Array(DType::bf16, {2, 1, kWidth}).fill(0);
  Array out_{DType::bf16, {2, 1, kWidth}};
  Array lse_{DType::fp32, {2, 1}};
};

}  // namespace latentops::test
