// The products from packed weights, on every level: in exact workspaces between guard pages, and on
// many threads. Here the reference decodes the weights. test_packed_weight.py checks it, and the
// packing, against the gguf package.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/isa.h"
#include "latentops/latentops.h"
#include "latentops/layer_ops.h"
#include "ops/linear/op.h"
#include "support.h"
#include "weights/matrix.h"

namespace latentops::test {
namespace {

Array random_bytes(DType type, const Dims& shape, Random& random) {
  const Array array(type, shape);
  for (int64_t i = 0; i < array.elements() * size_of(type); ++i)
    static_cast<uint8_t*>(array.data)[i] = random.between(0, 255);
  return array;
}

template <class Args>
Array packed_by(Args args) {
  const TensorSpec spec = output_specs(args)[0];
  const Array out(spec.dtype, spec.shape);
  args.out = out;
  run_in_exact_workspace(args, {.threads = 3});
  return out;
}

// Any codes, with modest scales.
Array random_gguf(WeightFormat format, int64_t experts, int64_t rows, int64_t columns,
                  Random& random) {
  const int64_t size = weights::format_of(format).gguf_bytes;
  const int64_t step = weights::format_of(format).column_step();
  const Array blocks = random_bytes(DType::uint8, {experts, rows, columns / step * size}, random);
  for (int64_t at = 0; at < blocks.elements(); at += size) {
    auto* const block = static_cast<uint8_t*>(blocks.data) + at;
    const uint8_t high_byte = step == 256 || format == WeightFormat::q8_0 ? 0x08 : 0x1c;
    if (format == WeightFormat::mxfp4) {
      block[0] = random.between(119, 122);
    } else {
      block[format == WeightFormat::q6_k ? size - 1 : 1] = high_byte;
    }
    if (format == WeightFormat::q4_k || format == WeightFormat::q5_k) block[3] = high_byte;
  }
  return packed_by(PackBlocksArgs{.blocks = blocks, .format = format});
}

struct RandomWeight : PackedWeight {
  RandomWeight(WeightFormat name, int64_t experts, int64_t n, int64_t k, Random& random)
      : PackedWeight{{}, name, n, k} {
    if (name == WeightFormat::plain) {  // Its last row ends at a guard page.
      const Array dense(kFloats.at(random.between(0, 2)), {experts, n, k});
      memory = dense.fill([&](int64_t) { return random.real(-0.1, 0.1); });
      data = memory;
      return;
    }
    const weights::Format& traits = weights::format_of(name);
    if (traits.is_made_from_blocks()) {
      memory = random_gguf(name, experts, n, k, random);
    } else if (traits.is_made_from_floats()) {
      memory = packed_by(PackWeightArgs{
          .weight = random_array(DType::fp32, {experts, n, k}, random, -0.1, 0.1), .format = name});
    } else if (name == WeightFormat::fp8_block) {
      memory = packed_by(PackScaledArgs{
          .values = random_array(DType::fp8_e4m3fn, {experts, n, k}, random, -20, 20),
          .scales = random_array(DType::fp32, {experts, ceil_div(n, 128), ceil_div(k, 128)}, random,
                                 0.001, 0.01),
          .format = name});
    } else {
      const DType scale = name == WeightFormat::int4_g32        ? DType::bf16
                          : name == WeightFormat::int4_g32_fp16 ? DType::fp16
                                                                : DType::fp32;
      memory = packed_by(
          PackScaledArgs{.values = random_bytes(DType::int32, {experts, n, k / 8}, random),
                         .scales = random_array(scale, {experts, n, k / 32}, random, -0.02, 0.02),
                         .format = name});
    }
    data = memory;
  }

  Array memory;
};

int64_t random_width(WeightFormat format, int64_t most, Random& random) {
  const int64_t step = format == WeightFormat::plain ? 1 : weights::format_of(format).column_step();
  return step * random.between(ceil_div(20, step), ceil_div(most, step));
}

Array spaced_array(DType type, const Dims& shape, Random& random) {
  const Array array(type, shape, random.pick({Spacing::dense, Spacing::everywhere}), random);
  return array.fill([&](int64_t) { return random.real(-2, 2); });
}

double bound_for(DType type) {
  return type == DType::fp32 ? 1e-5 : type == DType::fp16 ? 1e-3 : 5e-3;
}

// Every format in turn, with random sizes.
void for_each_format(const std::function<void(WeightFormat, Random&)>& body) {
  for (size_t number = 0; number < weights::kFormatChoices.size(); ++number) {
    SCOPED_TRACE(weights::kFormatChoices[number].name);
    for_each_seed(4, [&](Random& seeded) {
      Random random(seeded.between(0, 1 << 30) + number);
      body(static_cast<WeightFormat>(number), random);
    });
  }
}

class Weights : public OnBackend {
 protected:
  // Runs it into a tensor with gaps, and compares the relative L2 error with `bound`.
  template <class Args>
  static void expect_near_reference(Args args, double bound, Random& random) {
    const TensorSpec spec = output_specs(args)[0];
    const Array got(spec.dtype, spec.shape, Spacing::gaps, random);
    const Array expected(spec.dtype, spec.shape);
    args.out = got;
    run_in_exact_workspace(args, context(static_cast<int>(random.between(1, 3))));
    args.out = expected;
    run_in_exact_workspace(args, {.reference = true});
    double errors = 0;
    double squares = 0;
    std::vector<int64_t> all;
    for (int64_t i = 0; i < got.elements(); ++i) {
      errors += std::pow(got.get(i) - expected.get(i), 2);
      squares += std::pow(expected.get(i), 2);
      all.push_back(i);
    }
    EXPECT_LE(std::sqrt(errors), bound * std::sqrt(squares));
    EXPECT_TRUE(got.only_wrote(all));
  }

  // Workers run one after another, so the first steals all that it may.
  template <class Args>
  static void expect_the_same_bits_on_any_threads(Args args, int least_workers) {
    const TensorSpec spec = output_specs(args)[0];
    std::vector<std::byte> first;
    int most_workers = 1;
    for (const int threads : {1, 3, 64, 256}) {
      const Array out(spec.dtype, spec.shape);
      args.out = out;
      const auto in_turn = [](void* most, int workers, void (*work)(void*, int), void* job) {
        *static_cast<int*>(most) = std::max(*static_cast<int*>(most), workers);
        for (int worker = 0; worker < workers; ++worker) work(job, worker);
      };
      run_in_exact_workspace(
          args, threads == 3
                    ? context(3)
                    : Context{.threads = threads, .parallel_for = in_turn, .pool = &most_workers});
      if (threads == 1) first = out.bytes();
      EXPECT_EQ(out.bytes(), first) << threads << " threads";
    }
    EXPECT_GE(most_workers, least_workers);
  }
};

std::vector<std::string> levels() {
  std::vector<std::string> names = isas();
#if defined(__x86_64__)
  names.insert(names.end(), {"avx_vnni", "avx512_vnni"});
#elif defined(__aarch64__)
  names.insert(names.end(), {"neon_dot", "neon_i8mm"});
#endif
  return names;
}
INSTANTIATE_TEST_SUITE_P(, Weights, testing::ValuesIn(levels()),
                         [](const auto& each) { return each.param; });

TEST_P(Weights, UnpackAsTheReferenceReadsThem) {
  for_each_format([](WeightFormat format, Random& random) {
    const RandomWeight weight(format, random.between(1, 2), random.between(1, 40),
                              random_width(format, 400, random), random);
    if (format != WeightFormat::plain)
      expect_near_reference(UnpackWeightArgs{.weight = weight}, 0, random);
  });
}

TEST_P(Weights, EmbeddingGivesTheRowsThatTheReferenceReads) {
  for_each_format([](WeightFormat format, Random& random) {
    const RandomWeight weight(format, 1, 37, random_width(format, 700, random), random);
    const Array ids = indices({36, 0, random.between(0, 36)});
    const DType type = kFloats.at(random.between(0, 2));
    expect_near_reference(EmbeddingArgs{.ids = ids, .weight = weight, .dtype = type}, 0, random);
  });
}

// test_mla_layer.py checks these two against their definitions.
TEST_P(Weights, PrologAndEpilogKeepToTheirWorkspaces) {
  for_each_seed(6, [](Random& random) {
    const auto format = random.pick({WeightFormat::q4_0, WeightFormat::bf16, WeightFormat::plain});
    const int64_t tokens = random.pick({1, 5, 70});
    const bool is_split = random.one_in(2);
    const RandomWeight q_a(format, 1, 32, 64, random);
    const RandomWeight q_b(format, 1, int64_t{3} * 48, 32, random);
    const RandomWeight kv_a(format, 1, 80, 64, random);
    const RandomWeight kv_b(format, 1, int64_t{3} * 64, 64, random);
    const RandomWeight k_b(format, 3, 64, 32, random);
    const Array x = spaced_array(DType::fp32, {tokens, 64}, random);
    const Array angles = spaced_array(DType::fp32, {tokens, 16}, random);
    const Array gamma = random_array(DType::fp32, {64}, random);
    const Array slots = Array(DType::int32, {tokens}).fill([](int64_t i) { return i; });
    std::vector<std::array<Array, 3>> results;
    for (const Context& way : {context(3), Context{.reference = true}}) {
      const auto& [rows, q_latent, q_rope] = results.emplace_back(
          std::array{Array(DType::fp32, {1, tokens, 80}),
                     Array(DType::fp32, {tokens, 3, 64}, Spacing::gaps, random),
                     Array(DType::fp32, {tokens, 3, 16}, Spacing::gaps, random)});
      run_in_exact_workspace(MlaPrologArgs{.x = x,
                                           .cache = {.latent = rows, .latent_dim = 64},
                                           .slots = slots,
                                           .cos = angles,
                                           .sin = angles,
                                           .q_a = q_a,
                                           .q_gamma = gamma.slice(0, 0, 32),
                                           .q_b = q_b,
                                           .kv_a = kv_a,
                                           .kv_gamma = gamma,
                                           .kv_b = is_split ? k_b : kv_b,
                                           .heads = 3,
                                           .is_split = is_split,
                                           .activations = Activations::exact,
                                           .q_latent = q_latent,
                                           .q_rope = q_rope},
                             way);
    }
    for (size_t part = 0; part < 3; ++part) {
      for (int64_t i = 0; i < results[0][part].elements(); ++i)
        ASSERT_NEAR(results[0][part].get(i), results[1][part].get(i), 1e-4);
    }
    const RandomWeight o(format, 1, 40, int64_t{3} * 32, random);
    expect_near_reference(
        MlaEpilogArgs{.x = results[0][1], .kv_b = kv_b, .o = o, .activations = Activations::exact},
        1e-5, random);
  });
}

TEST_P(Weights, LinearIsNearTheReference) {
  for_each_format([](WeightFormat format, Random& random) {
    const RandomWeight weight(format, 1, random.between(20, 80), random_width(format, 300, random),
                              random);
    for (const int64_t tokens : {int64_t{1}, random.between(2, 19), random.between(65, 70)}) {
      const DType type = kFloats.at(random.between(0, 2));
      const Array x = spaced_array(type, {tokens, weight.columns}, random);
      const Array bias = random.one_in(2) ? Array() : spaced_array(type, {weight.rows}, random);
      const auto activations = random.pick(
          {Activations::automatic, Activations::automatic, Activations::exact, Activations::int8});
      const Array residual =
          random.one_in(2) ? Array() : spaced_array(type, {tokens, weight.rows}, random);
      expect_near_reference(
          LinearArgs{.x = x,
                     .weight = weight,
                     .bias = bias,
                     .activations = activations,
                     .residual = residual,
                     .nonlinearity = static_cast<Nonlinearity>(random.between(0, 4))},
          bound_for(type), random);
    }
  });
}

// The weight's last column ends at a guard page.
TEST_P(Weights, LinearReadsAColumnMajorWeight) {
  for_each_seed(12, [](Random& random) {
    const int64_t rows = random.between(20, 150);
    const int64_t columns = random.pick({int64_t{64}, random.between(2, 150)});
    RandomWeight weight(WeightFormat::plain, 1, rows, columns, random);
    weight.data.strides = {0, 1, rows};
    for (const int64_t tokens : {int64_t{1}, random.between(2, 32), random.between(33, 40)}) {
      const DType type = kFloats.at(random.between(0, 2));
      const Array x = random_array(type, {tokens, columns}, random);
      const Array residual = random_array(type, {tokens, rows}, random);
      expect_near_reference(LinearArgs{.x = x, .weight = weight, .residual = residual},
                            bound_for(type), random);
    }
  });
}

// Row r has r in every byte of its codes, and x is all 1 or all -1.
TEST_P(Weights, TheLargestIntegerSumsDoNotOverflow) {
  Random random(0);
  for (size_t number = 0; number < weights::kFormats.size(); ++number) {
    if (!weights::kFormats[number].is_made_from_blocks()) continue;
    const RandomWeight weight(static_cast<WeightFormat>(number), 1, 256, 256, random);
    const weights::Format& format = weights::kFormats[number];
    const weights::PanelLayout layout(format, 256);
    for (int64_t i = 0; i < 16 * layout.blocks() * format.value_bytes(); ++i) {
      const int64_t block = i / format.value_bytes();
      const int64_t panel = block / layout.blocks();
      static_cast<uint8_t*>(
          weight.data.data)[panel * layout.bytes() + layout.block(block % layout.blocks()) +
                            i % format.value_bytes()] = panel * 16 + i % 64 / 4;
    }
    for (const int64_t tokens : {1, 13}) {
      const Array x = Array(DType::fp32, {tokens, 256}).fill([](int64_t i) {
        return i / 256 % 2 == 0 ? -1 : 1;
      });
      expect_near_reference(LinearArgs{.x = x, .weight = weight}, 1e-5, random);
    }
  }
}

TEST_P(Weights, HeadLinearIsNearTheReference) {
  for_each_format([](WeightFormat format, Random& random) {
    const int64_t heads = random.between(1, 3);
    const int64_t step = random.pick({1, 16});
    const int64_t first_row = step * random.between(0, 20 / step);
    const int64_t rows = step * random.between(16 / step, (random.one_in(4) ? 150 : 40) / step);
    const bool is_stacked = random.one_in(2);
    const RandomWeight weight(format, is_stacked ? 1 : heads,
                              (first_row + rows) * (is_stacked ? heads : 1),
                              random_width(format, 200, random), random);
    for (const bool transposed : {false, true}) {
      const DType type = kFloats.at(random.between(0, 2));
      const Array x = spaced_array(
          type, {random.pick({1, 2, 5, 18}), heads, transposed ? rows : weight.columns}, random);
      expect_near_reference(HeadLinearArgs{.x = x,
                                           .weight = weight,
                                           .first_row = first_row,
                                           .rows = rows,
                                           .transposed = transposed},
                            bound_for(type), random);
    }
  });
}

Array random_ids(int64_t tokens, int64_t top_k, int64_t experts, Random& random) {
  return Array(random.pick({DType::int32, DType::int64}), {tokens, top_k}).fill([&](int64_t) {
    return random.between(-1, experts - 1);
  });
}

// A hidden value that lies near the middle of two codes may be rounded either way, hence int8's
// bound.
TEST_P(Weights, MoeIsNearTheReference) {
  for_each_format([](WeightFormat format, Random& random) {
    const int64_t experts = random.between(1, 3);
    const int64_t width = random_width(format, 70, random);
    const auto down_format = random.pick({WeightFormat::bf16, WeightFormat::q5_0});
    const int64_t hidden = random_width(down_format, 60, random);
    const RandomWeight gate_up(format, experts, 2 * hidden, width, random);
    const RandomWeight down(down_format, experts, width, hidden, random);
    const DType type = kFloats.at(random.between(0, 2));
    const int64_t tokens = random.pick({1, 6, 40});
    const Array x = spaced_array(type, {tokens, width}, random);
    const auto activations = random.pick({Activations::automatic, Activations::exact});
    const double bound = activations == Activations::exact ? 2 * bound_for(type) : 1e-2;
    const double limit = random.one_in(2) ? 0.5 : NAN;
    expect_near_reference(MoeArgs{x, gate_up, down, random_ids(tokens, 2, experts, random),
                                  spaced_array(type, {tokens, 2}, random), activations, limit},
                          bound, random);
    if (experts == 1)
      expect_near_reference(GatedMlpArgs{x, gate_up, down, activations, limit}, bound, random);
  });
}

TEST_P(Weights, BitsDoNotDependOnTheThreads) {
  for_each_seed(10, [](Random& random) {
    const auto format = random.pick({WeightFormat::q4_k, WeightFormat::q8_0, WeightFormat::bf16,
                                     WeightFormat::fp8_block, WeightFormat::plain});
    const int64_t tokens = random.pick({1, 3, 35, 50, 99});
    const RandomWeight gate_up(format, 2, 512, 256, random);
    const RandomWeight down(format, 2, 256, 256, random);
    const Array x = random_array(random.pick({DType::fp32, DType::bf16}), {tokens, 2, 256}, random);
    const Array rows = random_array(x.dtype, {tokens, 256}, random);
    const RandomWeight one(format, 1, 512, 256, random);
    const RandomWeight other(format, 1, 256, 256, random);
    expect_the_same_bits_on_any_threads(GatedMlpArgs{x, one, other}, 1);
    expect_the_same_bits_on_any_threads(HeadLinearArgs{.x = x, .weight = gate_up, .rows = 500},
                                        tokens > 3 ? 8 : 2);
    expect_the_same_bits_on_any_threads(
        HeadLinearArgs{.x = x, .weight = gate_up, .rows = 256, .transposed = true}, 1);
    expect_the_same_bits_on_any_threads(
        MoeArgs{rows, gate_up, down, random_ids(tokens, 2, 2, random),
                random_array(DType::fp32, {tokens, 2}, random)},
        tokens > 3 ? 8 : 2);
  });
}

TEST_P(Weights, BitsOfAColumnMajorProductDoNotDependOnTheThreads) {
  Random random(4);
  RandomWeight weight(WeightFormat::plain, 1, 700, 199, random);
  weight.data.strides = {0, 1, 700};
  for (const int64_t tokens : {1, 19, 70}) {
    const Array x = random_array(DType::fp32, {tokens, 199}, random);
    expect_the_same_bits_on_any_threads(
        LinearArgs{.x = x, .weight = weight, .nonlinearity = Nonlinearity::gelu}, 4);
  }
}

TEST_P(Weights, BitsOfSeveralWavesDoNotDependOnTheThreads) {
  Random random(3);
  const RandomWeight gate_up(WeightFormat::fp16, 1, 32, 8, random);
  const RandomWeight down(WeightFormat::fp16, 1, 8, 16, random);
  const Array x = random_array(DType::fp32, {2051, 8}, random);
  expect_the_same_bits_on_any_threads(LinearArgs{.x = x, .weight = gate_up}, 2);
  expect_the_same_bits_on_any_threads(GatedMlpArgs{x, gate_up, down}, 2);
}

// A layer this large takes every one of 256 threads, even for one token.
TEST(WeightsOnManyThreads, GiveTheBitsOfOne) {
  Random random(1);
  const RandomWeight tall(WeightFormat::q8_0, 1, 16, 2048, random);
  PackedWeight weight{tall.data, tall.format, 8192, 2048};
  weight.data.shape[1] = 512;  // the same panel again and again
  weight.data.strides[1] = 0;
  const Array x = random_array(DType::fp32, {1, 2048}, random);
  const Array bias = random_array(DType::fp32, {8192}, random);
  const Array alone(DType::fp32, {1, 8192});
  linear({.x = x, .weight = weight, .bias = bias, .out = alone}, {.threads = 1});
  for (const int threads : {64, 256}) {
    const Array out(DType::fp32, {1, 8192});
    CountingPool pool;
    run_in_exact_workspace(LinearArgs{.x = x, .weight = weight, .bias = bias, .out = out},
                           pool.context(threads));
    EXPECT_EQ(pool.workers, threads);
    EXPECT_EQ(out.bytes(), alone.bytes());
  }
}

TEST(LinearInAGraph, IsDeclinedOnlyForAMatrixUnit) {
  const auto is_declined = [](DType type, int64_t tokens, WeightFormat format) {
    Random random(5);
    const LinearArgs args{.x = Tensor(nullptr, type, {tokens, 32}),
                          .weight = RandomWeight(format, 1, 16, 32, random)};
    return !ops::linear::declare().declines(&args, {}).empty();
  };
  EXPECT_EQ(is_declined(DType::bf16, 17, WeightFormat::plain),
            cpu::includes(cpu::cpu_features(), cpu::kAmx));
  EXPECT_FALSE(is_declined(DType::bf16, 16, WeightFormat::plain));
  EXPECT_FALSE(is_declined(DType::fp32, 17, WeightFormat::plain));
  EXPECT_FALSE(is_declined(DType::bf16, 17, WeightFormat::q8_0));
}

TEST(WeightsOnAGpu, AreRefused) {
  Random random(2);
  RandomWeight weight(WeightFormat::q4_0, 1, 16, 32, random);
  Array x(DType::fp32, {1, 32});
  Array out(DType::fp32, {1, 16});
  x.device = out.device = {DeviceType::cuda};
  const auto call = [&] { linear({.x = x, .weight = weight, .out = out}); };
  EXPECT_EQ(refusal(ErrorKind::type, call),
            "[linear] weight: expected device cuda:0, as x, got cpu");
  weight.data.device = x.device;
  EXPECT_EQ(refusal(ErrorKind::type, call),
            "[linear] x: expected device cpu, as this build has no cuda kernel for it, got cuda:0");
}

TEST(WeightsInC, ArePackedAndMultiplied) {
  const Array values =
      Array(DType::fp32, {3, 32}).fill([](int64_t i) { return i % 32 == 0 ? 127 : i / 32; });
  const Array packed(DType::uint8, {1, 1, 544});
  const Array x = Array(DType::fp32, {32}).fill(127);
  const Array out(DType::fp32, {3});
  std::vector<latentops_tensor> views;
  for (const Array* each : {&values, &packed, &x, &out})
    views.push_back({each->data, static_cast<int32_t>(each->dtype), each->rank(),
                     each->shape.begin(), nullptr, LATENTOPS_CPU, 0, 0});
  const std::array packing = {latentops_tensor_arg("weight", views.data()),
                              latentops_text_arg("format", "q8_0"),
                              latentops_tensor_arg("out", &views[1])};
  ASSERT_EQ(latentops_call("pack_weight", packing.data(), packing.size(), nullptr), LATENTOPS_OK)
      << latentops_last_error();
  const std::array product = {
      latentops_tensor_arg("x", &views[2]),        latentops_tensor_arg("weight", &views[1]),
      latentops_text_arg("weight_format", "q8_0"), latentops_integer_arg("weight_rows", 3),
      latentops_integer_arg("weight_columns", 32), latentops_tensor_arg("out", &views[3])};
  ASSERT_EQ(latentops_call("linear", product.data(), product.size(), nullptr), LATENTOPS_OK)
      << latentops_last_error();
  EXPECT_EQ(out.row(0), (std::vector<double>{127 * 127, 127 * (127 + 31), 127 * (127 + 62)}));
}

}  // namespace
}  // namespace latentops::test
