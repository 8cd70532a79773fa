// What is particular to AMX: its instructions, the permission, and each thread's set-up. The
// kernel's results are tested with every other's, as the level "amx".
#if defined(__x86_64__)
#include <cpuid.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "amx_model.h"
#include "core/interrupt.h"
#include "cpu/gemm.h"
#include "cpu/gemm/amx/tiles.h"
#include "support.h"

namespace latentops::test {
namespace {

bool has_real_amx() {
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 0, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  return (leaf[3] >> 22 & 1) != 0;
}

// They run on the hardware if there is any, and else on the model.
class AmxInstructions : public testing::Test {
 protected:
  void SetUp() override {
    install_amx_model();
    if (has_real_amx() && syscall(SYS_arch_prctl, 0x1023, 18) != 0)
      GTEST_SKIP() << "this machine or build lacks permission for amx";
  }
};

// Sizes are {rows, bytes of a row}, for the first tiles.
[[gnu::always_inline]] inline void configure_first(std::array<std::array<uint8_t, 2>, 3> sizes) {
  cpu::TileConfig config;
  for (size_t tile = 0; tile < sizes.size(); ++tile) {
    config.rows[tile] = sizes[tile][0];
    config.row_bytes[tile] = sizes[tile][1];
  }
  cpu::tile_configure(&config);
}

constexpr uint16_t bf16(float exact) { return std::bit_cast<uint32_t>(exact) >> 16; }

// This file is compiled with -O2. Every store here is dead to a compiler that does not know what
// the instructions read, and GCC 11 and 12 delete such stores before their own intrinsics.
TEST_F(AmxInstructions, SeeTheStoresBeforeThem) {
  configure_first({{{1, 8}, {1, 8}, {2, 8}}});
  std::array<float, 2> c = {1000, 2000};
  cpu::tile_load<0>(c.data(), 0);
  c = {-1, -1};
  std::array<uint16_t, 8> operand = {bf16(1), bf16(2), bf16(3), bf16(4)};
  cpu::tile_load<1>(operand.data(), 0);
  operand = {bf16(1), 0, 0, bf16(1), bf16(10), 0, 0, bf16(10)};
  cpu::tile_load<2>(operand.data(), 8);
  cpu::tile_dot<0, 1, 2>();
  cpu::tile_store<0>(c.data(), 0);
  EXPECT_EQ(c[0], 1000 + 1 * 1 + 3 * 10);
  EXPECT_EQ(c[1], 2000 + 2 * 1 + 4 * 10);
  cpu::tile_zero<0>();
  cpu::tile_store<0>(c.data(), 0);
  EXPECT_EQ(c[0], 0);
  cpu::tile_release();
}

#if defined(LATENTOPS_EMULATE_AVX512)
TEST_F(AmxInstructions, FaultOnTheModelAsOnTheHardware) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto rule = [](const char* words) { return has_real_amx() ? "" : words; };
  EXPECT_DEATH(cpu::tile_zero<0>(), rule("a configured tile"));
  EXPECT_DEATH(configure_first({{{17, 64}}}), rule("at most 16 rows"));
  configure_first({{{16, 64}, {16, 64}, {8, 64}}});
  EXPECT_DEATH((cpu::tile_dot<0, 1, 2>()), rule("shapes that fit"));
  cpu::tile_release();
}
#endif

class Amx : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(, Amx, testing::Values("amx"),
                         [](const auto& each) { return each.param; });

// As a signal handler does that calls torch, or us.
TEST_P(Amx, OutlastsOtherCodeThatReleasesTheTiles) {
  static int handled = 0;
  handled = 0;
  const Interruptible interruptible([] {
    cpu::gemm::ThreadSetup().use(
        cpu::gemm::choose(cpu::active_level(), {.may_round_to_bf16 = true}));
    return ++handled < 0;
  });
  const Array q = Array(DType::bf16, {1, 16, 1, 32}).fill(1);
  const Tensor k(q.data, q.dtype, {1, 4000, 1, 32}, {0, 0, 0, 1});
  const Array out(DType::bf16, q.shape);
  while (handled < 2) {
    attention({.q = q, .k = k, .v = k, .out = out}, context());
    ASSERT_EQ(out.bytes(), q.bytes());
  }
}

// From now on this process's own calls of arch_prctl fail, as under a kernel that refuses the
// tiles.
bool forbid_arch_prctl() {
  std::array<sock_filter, 4> rules = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_arch_prctl, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

// It has no fixture, which would ask for permission first. The child is a fresh process.
TEST(AmxRefused, LeavesAvx512) {
  if (!cpu::includes(cpu::cpu_features(), cpu::kAmx))
    GTEST_SKIP() << "this machine or build lacks amx";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [] {
    if (forbid_arch_prctl()) set_max_isa("amx");
    std::cerr << "chose " << isa() << ", of " << std::ranges::count(available_isas(), "amx")
              << " amx";
    std::_Exit(0);
  };
  EXPECT_EXIT(report(), testing::ExitedWithCode(0), "chose avx512_vnni, of 0 amx");
}

}  // namespace
}  // namespace latentops::test
#endif
