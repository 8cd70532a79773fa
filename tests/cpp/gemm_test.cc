// Every matrix kernel, through its declaration alone.
#include "cpu/gemm.h"

#include <cmath>
#include <set>

#include "latentops/numbers.h"
#include "support.h"

namespace latentops::test {
namespace {

namespace gemm = cpu::gemm;

class Gemm : public OnBackend {
 protected:
  // All that this level may choose.
  static void for_each_kernel(const std::function<void(const gemm::Kernel&)>& body) {
    std::set<std::string_view> seen;
    for (const int64_t n : {1, 16, 32, 1000}) {
      for (const bool may_round : {false, true}) {
        const gemm::Kernel& kernel = gemm::choose(cpu::active_level(), {n, DType::fp32, may_round});
        if (!seen.insert(kernel.name).second) continue;
        SCOPED_TRACE(kernel.name);
        gemm::ThreadSetup setup;
        setup.use(kernel);
        body(kernel);
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Gemm, testing::ValuesIn(isas()),
                         [](const auto& each) { return each.param; });

Array dense_random(DType type, const Dims& shape, Random& random) {
  return Array(type, shape, Spacing::dense, random).fill([&](int64_t) {
    return random.real(-1, 1);
  });
}

// An A that a kernel reads in place: rows of a matrix, in order or not, and then rows of zeros.
struct Operand {
  Operand(const gemm::Kernel& kernel, int count, Random& random)
      : type(kernel.widens ? kFloats.at(random.between(0, 2)) : kernel.operand),
        width(round_up(random.pick({1, 40, 64, 130, 576, 1100}), kernel.kr)),
        matrix(dense_random(type, {count, width}, random)),
        zeros(Array(type, {width}).fill(0)) {
    const int64_t in_order = random.pick({0, 20, count});
    for (int r = 0; r < count; ++r) {
      const int64_t row = r < in_order ? r : random.between(0, count - 1);
      list.push_back(matrix.address(row * width));
      values.push_back(matrix.row(row));
    }
    list.resize(count + gemm::kMaxStep, zeros.address(0));
  }

  gemm::Rows rows() const { return {list.data(), 0, type}; }

  DType type;
  int64_t width;
  Array matrix;
  Array zeros;
  std::vector<const std::byte*> list;
  std::vector<std::vector<double>> values;
};

struct Columns {
  Columns(const gemm::Kernel& kernel, Random& random) {
    const auto end = static_cast<int>(random.between(1, kernel.max_n));
    const auto first = static_cast<int>(kernel.takes_lane_ranges ? random.between(0, end - 1) : 0);
    lanes = {first, end - first};
    width = static_cast<int>(round_up(end, kernel.nr));
  }

  bool has(int n) const { return n >= lanes.first && n < lanes.first + lanes.count; }

  gemm::Lanes lanes;
  int width;
};

float* floats(const Array& array) { return static_cast<float*>(array.data); }

// The operands are exact in the kernel's type, so only the sums are rounded.
testing::AssertionResult is_the_sum(double got, Exact sum) {
  if (std::abs(got - sum.value) <= 1e-6 * sum.size) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected " << sum.value << ", got " << got;
}

void add_term(Exact& sum, double term) { sum = {sum.value + term, sum.size + std::abs(term)}; }

TEST_P(Gemm, NtMatchesFloat64) {
  for_each_kernel([](const gemm::Kernel& kernel) {
    for_each_seed(30, [&](Random& random) {
      const auto m = static_cast<int>(random.pick({1, 4, 13, 16, 33, 50}));
      const Operand a(kernel, m, random);
      const Columns n(kernel, random);
      const int64_t pitch = round_up(a.width, gemm::kMaxStep);
      const Array b = dense_random(kernel.operand, {n.width, pitch}, random);
      const Array packed(kernel.operand, b.shape);
      kernel.pack_b({b.address(0), pitch * size_of(b.dtype)}, n.width, a.width, floats(packed));
      const Array c = dense_random(DType::fp32, {round_up(m, kernel.mr), n.width}, random);
      std::vector<std::vector<double>> before(m);
      for (int r = 0; r < m; ++r) before[r] = c.row(r);
      const bool adds = random.one_in(2);
      cpu::PrefetchList nothing;
      kernel.gemm_nt({a.rows(), floats(packed), {floats(c), n.width}, m, n.lanes, a.width, adds},
                     nothing);
      for (int j = 0; j < n.width; ++j) {
        const std::vector<double> column = b.row(j);
        for (int r = 0; r < m && (n.has(j) || kernel.takes_lane_ranges); ++r) {
          Exact sum{};
          if (adds || !n.has(j)) add_term(sum, before[r][j]);
          for (int64_t k = 0; n.has(j) && k < a.width; ++k)
            add_term(sum, a.values[r][k] * column[k]);
          ASSERT_TRUE(is_the_sum(c.get(r * n.width + j), sum)) << " at " << r << ", " << j;
        }
      }
    });
  });
}

// sums = sums * beta + A^T B for a random B and beta. `exact` is [n][m], and follows.
void add_a_product(const gemm::Kernel& kernel, const Operand& a, const Columns& n, gemm::Sums sums,
                   std::vector<ExactRow>& exact, Random& random) {
  const auto k = static_cast<int>(a.values.size());
  const int64_t in_a_word = gemm::kWordBytes / size_of(kernel.operand);
  const Array b(kernel.operand, {round_up(k, 4) / in_a_word, n.width, in_a_word});
  const auto place = [&](int64_t row, int64_t j) {
    return (row / in_a_word * n.width + j) * in_a_word + row % in_a_word;
  };
  b.fill(0);
  const Array beta = Array(DType::fp32, {n.width}).fill([&](int64_t) {
    return random.pick({1.0, 1.0, 0.5, 0.0});
  });
  for (int j = 0; j < n.width; ++j) {
    for (Exact& sum : exact[j]) sum.value *= beta.get(j);
    for (int row = 0; row < k; ++row) {
      b.set(place(row, j), random.real(0, 1));
      const double weight = b.get(place(row, j));
      for (int64_t i = 0; i < a.width; ++i) add_term(exact[j][i], a.values[row][i] * weight);
    }
  }
  const Array packed(DType::uint8, {gemm::packed_a_bytes(k, a.width)});
  packed.reset(std::byte{0xff});
  const Array strided(DType::fp32, {k, round_up(a.width, 4)});
  gemm::TnJob job{.a = a.rows(),
                  .b = {floats(b), n.width},
                  .beta = floats(beta),
                  .c = sums,
                  .m = a.width,
                  .n = n.lanes,
                  .k = k};
  cpu::PrefetchList nothing;
  if (kernel.tn_input == gemm::TnInput::packed) {
    job.a_strided = kernel.pack_a(a.rows(), k, a.width, packed.address(0), nothing);
  } else if (kernel.tn_input == gemm::TnInput::strided) {
    const int64_t pitch = strided.shape[1];
    strided.fill(
        [&](int64_t i) { return i % pitch < a.width ? a.values[i / pitch][i % pitch] : 0; });
    job.a_strided = {strided.address(0), pitch * gemm::kWordBytes};
  }
  kernel.gemm_tn(job, nothing);
}

TEST_P(Gemm, TnMatchesFloat64WhenCombinedAndUnpacked) {
  for_each_kernel([](const gemm::Kernel& kernel) {
    for_each_seed(20, [&](Random& random) {
      const Operand a(kernel, random.pick({1, 2, 7, 32, 35, gemm::kMaxTnDepth}), random);
      const Columns n(kernel, random);
      const int64_t pitch = round_up(a.width, gemm::kMaxLanes);
      std::array<Array, 2> memory;
      std::array<gemm::Sums, 2> sums;
      std::array<std::vector<ExactRow>, 2> exact;
      for (const int i : {0, 1}) {
        memory[i] = Array(DType::fp32, {n.width, pitch}).fill(0);
        sums[i] = {floats(memory[i]), n.width, pitch};
        exact[i].assign(n.width, ExactRow(a.width));
      }
      for (const int i : {0, 0, 1}) add_a_product(kernel, a, n, sums[i], exact[i], random);
      const Array factors = dense_random(DType::fp32, {3, n.width}, random);  // keep, take, divisor
      const int end = n.lanes.first + n.lanes.count;
      kernel.combine(sums[0], floats(factors), sums[1], floats(factors) + n.width, end, a.width);
      const Array out(DType::fp32, {n.width, pitch});
      kernel.unpack(sums[0], floats(factors) + int64_t{2} * n.width, end, a.width, floats(out),
                    pitch);
      for (int j = n.lanes.first; j < end; ++j) {
        for (int64_t i = 0; i < a.width; ++i) {
          Exact sum{0, exact[0][j][i].size + exact[1][j][i].size};
          for (const int part : {0, 1})
            sum.value += exact[part][j][i].value * factors.get(part * n.width + j);
          ASSERT_TRUE(is_the_sum(out.get(j * pitch + i) * factors.get(2 * n.width + j), sum))
              << " at " << i << ", " << j;
        }
      }
    });
  });
}

TEST_P(Gemm, ALevelTakesItsOwnBf16Kernel) {
  const std::string_view name = gemm::choose(cpu::active_level(), {.may_round_to_bf16 = true}).name;
  EXPECT_EQ(name, GetParam() == "amx"           ? "amx"
                  : GetParam() == "avx512_bf16" ? "bf16 dot"
                  : GetParam() == "neon_bf16"   ? "bfmmla"
                                                : "vector");
  EXPECT_EQ(gemm::choose(cpu::active_level(), {3, DType::bf16, true}).name, "few rows");
  for_each_kernel([](const gemm::Kernel& kernel) { EXPECT_GT(kernel.peak_probe(10), 0); });
}

TEST_P(Gemm, SixteenRowsTakeANarrowKernelWhereTheyFillOneVector) {
  const auto name_for = [](int64_t n, bool may_round) {
    return gemm::choose(cpu::active_level(), {n, DType::fp32, may_round}).name;
  };
  const bool has_16_lanes = GetParam().starts_with("avx512") || GetParam() == "amx";
  EXPECT_EQ(name_for(16, false).starts_with("narrow"), has_16_lanes);
  EXPECT_EQ(name_for(16, true).starts_with("narrow"), has_16_lanes && GetParam() != "amx");
  EXPECT_EQ(name_for(17, false), "vector");
}

TEST_P(Gemm, TheBf16DotPacksAOnlyForSeveralPanels) {
  const auto packs = [](int64_t n) {
    return gemm::choose(cpu::active_level(), {n, DType::bf16, true}).pack_a != nullptr;
  };
  const bool has_matrix_unit = GetParam() == "amx" || GetParam() == "neon_bf16";
  EXPECT_EQ(packs(16), has_matrix_unit);
  EXPECT_EQ(packs(32), has_matrix_unit);
  EXPECT_EQ(packs(33), has_matrix_unit || GetParam() == "avx512_bf16");
}

}  // namespace
}  // namespace latentops::test
