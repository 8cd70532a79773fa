#if defined(__x86_64__)
#include "amx_model.h"

#include <ucontext.h>

#include <array>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace latentops::test {
namespace tile_unit {
namespace {

void expect(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The CPU would fault. It needs %s.\n", rule);
  std::abort();
}

struct Tile {
  int rows = 0;  // 0 if it is not configured
  int row_bytes = 0;
  std::array<std::array<uint32_t, 16>, 16> words{};
};

// Each thread has its own, as on the hardware.
thread_local std::array<Tile, 8> tiles;

Tile& configured(int number) {
  expect(number < 8, "one of eight tiles");
  expect(tiles[number].rows > 0, "a configured tile");
  expect(tiles[number].row_bytes % 4 == 0, "rows of whole words");
  return tiles[number];
}

// Byte 0 is the palette. 16-bit widths start at byte 16, and counts of rows at byte 48.
void configure(const uint8_t* bytes) {
  tiles = {};
  if (bytes[0] == 0) return;
  expect(bytes[0] == 1, "palette 0 or 1");
  for (int i = 1; i < 16; ++i) expect(bytes[i] == 0, "zeros in the reserved bytes");
  for (int number = 0; number < 16; ++number) {
    const int row_bytes = bytes[16 + 2 * number] + 256 * bytes[17 + 2 * number];
    const int rows = bytes[48 + number];
    expect(number < 8 || rows + row_bytes == 0, "one of eight tiles");
    expect(rows <= 16 && row_bytes <= 64, "at most 16 rows of 64 bytes");
    expect((rows == 0) == (row_bytes == 0), "both sizes of a tile, or neither");
    if (number < 8) tiles[number] = {rows, row_bytes};
  }
}

// Subnormal inputs and results count as zero.
float flushed(double exact) {
  const auto value = static_cast<float>(exact);
  return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
}

void expect_a_product(const Tile& c, const Tile& left, const Tile& right) {
  expect(&c != &left && &c != &right && &left != &right, "three different tiles");
  expect(c.rows == left.rows && c.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows,
         "shapes that fit a product");
}

void multiply_bytes(Tile& c, const Tile& left, const Tile& right) {
  expect_a_product(c, left, right);
  for (int i = 0; i < c.rows; ++i) {
    for (int j = 0; j < c.row_bytes / 4; ++j) {
      for (int k = 0; k < 4 * right.rows; ++k) {
        c.words[i][j] += static_cast<int8_t>(left.words[i][k / 4] >> k % 4 * 8) *
                         static_cast<int8_t>(right.words[k / 4][j] >> k % 4 * 8);
      }
    }
  }
}

// The products of the even and of the odd values are summed apart, from zero, and then added to c.
void multiply(Tile& c, const Tile& left, const Tile& right) {
  expect_a_product(c, left, right);
  const auto even = [](uint32_t word) -> double {
    return flushed(std::bit_cast<float>(word << 16));
  };
  const auto odd = [&](uint32_t word) { return even(word >> 16); };
  for (int i = 0; i < c.rows; ++i) {
    for (int j = 0; j < c.row_bytes / 4; ++j) {
      double evens = 0;
      double odds = 0;
      for (int w = 0; w < right.rows; ++w) {
        evens = flushed(evens + even(left.words[i][w]) * even(right.words[w][j]));
        odds = flushed(odds + odd(left.words[i][w]) * odd(right.words[w][j]));
      }
      const double before = flushed(std::bit_cast<float>(c.words[i][j]));
      c.words[i][j] = std::bit_cast<uint32_t>(flushed(before + flushed(evens + odds)));
    }
  }
}

// An instruction with a three-byte VEX prefix. For a tile's rows, the index register is the stride.
struct Instruction {
  Instruction(const uint8_t* code, const greg_t* registers) {
    expect(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x84) == 0,
           "a known instruction");
    const auto extension = [&](int bit) { return (~code[1] >> bit & 1) * 8; };
    const auto value_of = [&](int number) {
      constexpr std::array kInOrder = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                       REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                       REG_R12, REG_R13, REG_R14, REG_R15};
      return registers[kInOrder[number]];
    };
    operation = (code[2] & 3) << 8 | code[3];
    vvvv = ~code[2] >> 3 & 15;
    reg = (code[4] >> 3 & 7) + extension(7);
    rm = (code[4] & 7) + extension(5);
    const int mode = code[4] >> 6;
    has_memory = mode != 3;
    if (!has_memory) return;
    int base = rm;
    if (rm % 8 == 4) {
      const uint8_t sib = code[length++];
      const int index = (sib >> 3 & 7) + extension(6);
      base = (sib & 7) + extension(5);
      stride = index == 4 ? 0 : value_of(index) << (sib >> 6);
    }
    expect(mode == 1 || (mode == 0 && base % 8 != 5), "an address that the wrappers can give");
    address = reinterpret_cast<uint8_t*>(value_of(base) +
                                         (mode == 1 ? static_cast<int8_t>(code[length++]) : 0));
  }

  int length = 5;
  int operation = 0;  // the implied prefix (none, 66, F3 or F2) as 0 to 3, and the opcode
  int reg = 0;
  int rm = 0;
  int vvvv = 0;
  bool has_memory = false;
  uint8_t* address = nullptr;
  int64_t stride = 0;
};

void execute(const Instruction& op) {
  if (op.operation == 0x049 && op.has_memory) {  // ldtilecfg
    configure(op.address);
  } else if (op.operation == 0x049) {  // tilerelease
    tiles = {};
  } else if (op.operation == 0x349) {  // tilezero
    configured(op.reg).words = {};
  } else if (op.operation == 0x34b || op.operation == 0x14b) {  // tileloadd, tileloaddt1
    Tile& tile = configured(op.reg);
    for (int r = 0; r < tile.rows; ++r)
      std::memcpy(&tile.words[r], op.address + r * op.stride, tile.row_bytes);
  } else if (op.operation == 0x24b) {  // tilestored
    const Tile& tile = configured(op.reg);
    for (int r = 0; r < tile.rows; ++r)
      std::memcpy(op.address + r * op.stride, &tile.words[r], tile.row_bytes);
  } else if (op.operation == 0x35e) {  // tdpbssd
    multiply_bytes(configured(op.reg), configured(op.rm), configured(op.vvvv));
  } else {
    expect(op.operation == 0x25c, "a known instruction");  // tdpbf16ps
    multiply(configured(op.reg), configured(op.rm), configured(op.vvvv));
  }
}

// qemu does not align a handler's stack.
[[gnu::force_align_arg_pointer]] void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/,
                                                             void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction op(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
  execute(op);
  registers[REG_RIP] += op.length;
}

#if defined(LATENTOPS_EMULATE_AVX512)
[[gnu::constructor]] void install_at_the_start() { install_amx_model(); }
#endif

}  // namespace
}  // namespace tile_unit

void install_amx_model() {
  struct sigaction action = {};
  action.sa_sigaction = tile_unit::on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace latentops::test
#endif
