#include "cpu/isa.h"

#include <algorithm>
#include <array>

#include "core/setting.h"
#include "cpu/gemm/amx/enable.h"
#include "latentops/check.h"
#include "latentops/runtime.h"

namespace latentops::cpu {
namespace {

// Within an architecture, a later one is better.
constexpr std::array<Level, 11> kLevels = {{
    {"portable", 0, Isa::portable},
    {"avx2", kAvx2, Isa::avx2},
    {"avx_vnni", kAvx2 | kAvxVnni, Isa::avx2},
    {"avx512", kAvx2 | kAvx512, Isa::avx512},
    {"avx512_vnni", kAvx2 | kAvx512 | kAvx512Vnni, Isa::avx512},
    {"avx512_bf16", kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16, Isa::avx512_bf16},
    {"amx", kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16 | kAmx, Isa::avx512_bf16},
    {"neon", kNeon, Isa::neon},
    {"neon_dot", kNeon | kNeonDot, Isa::neon},
    {"neon_i8mm", kNeon | kNeonDot | kNeonI8mm, Isa::neon},
    {"neon_bf16", kNeon | kNeonDot | kNeonI8mm | kNeonBf16, Isa::neon_bf16},
}};

bool is_available(const Level& level) {
  constexpr std::array kBuilt = {LATENTOPS_BUILT_ISAS};
  return std::ranges::find(kBuilt, level.isa) != kBuilt.end() &&
         includes(cpu_features(), level.features) &&
         (!includes(level.features, kAmx) || gemm::enable_amx());
}

int best_within(Features allowed) {
  for (int number = kLevels.size() - 1; number > 0; --number) {
    const Level& level = kLevels[number];
    if (!includes(allowed, level.features)) continue;
    if (is_available(level)) return number;
    // On CPUs with AMX, the vector bf16 dot is slower than fp32. It is no fallback for the unit.
    if (includes(level.features & cpu_features(), kAmx)) allowed &= ~kAvx512Bf16;
  }
  return 0;
}

int best_up_to(std::string_view argument, std::string_view cap) {
  const auto* named = std::ranges::find(kLevels, cap, &Level::name);
  if (named == kLevels.end()) {
    refuse(ErrorKind::value, argument,
           one_of(kLevels, [](const Level& level) { return level.name; }), in_quotes(cap));
  }
  // A level does not have every feature of those before it: Zen 4 has AVX-512, but no AVX-VNNI.
  Features allowed = 0;
  for (const Level* level = kLevels.data(); level <= named; ++level) {
    if ((level->features & named->features) != 0) allowed |= level->features;
  }
  return best_within(allowed);
}

constinit Setting chosen_level("LATENTOPS_ISA", [](std::string_view name, std::string_view cap) {
  return cap.empty() ? best_within(cpu_features()) : best_up_to(name, cap);
});

}  // namespace

const Level& active_level() { return kLevels[chosen_level.get()]; }

}  // namespace latentops::cpu

namespace latentops {

std::string_view isa() { return cpu::active_level().name; }

void set_max_isa(std::string_view name) {
  cpu::chosen_level.set(cpu::best_up_to("[set_max_isa] name", name));
}

std::vector<std::string_view> available_isas() {
  std::vector<std::string_view> names;
  for (const cpu::Level& level : cpu::kLevels) {
    if (cpu::is_available(level)) names.push_back(level.name);
  }
  return names;
}

}  // namespace latentops
