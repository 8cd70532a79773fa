#include "core/overlap.h"

#include <algorithm>

#include "support.h"

namespace latentops::test {
namespace {

// Nothing is read, so the views need no memory behind them.
Tensor view_at(int64_t address, DType type, const Dims& shape, const Dims& strides) {
  return {reinterpret_cast<void*>((int64_t{1} << 40) + address), type, shape, strides};
}

Tensor random_view(Random& random) {
  const DType type = random.pick({DType::int8, DType::fp16, DType::fp32});
  Dims shape = random.pick({Dims{}, Dims{1}, Dims{1, 1}, Dims{1, 1, 1}, Dims{1, 1, 1, 1}});
  Dims strides = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    shape[axis] = random.between(1, 4);
    strides[axis] = random.one_in(3) ? random.between(-2, 2) : random.between(-24, 24);
  }
  return view_at(random.between(0, 12) * size_of(type), type, shape, strides);
}

std::vector<int64_t> sorted_bytes(const Tensor& view) {
  std::vector<int64_t> bytes;
  for (int64_t position = 0; position < view.elements(); ++position) {
    auto address = reinterpret_cast<int64_t>(view.data);
    int64_t rest = position;
    for (int axis = 0; axis < view.rank(); rest /= view.shape[axis++]) {
      address += rest % view.shape[axis] * view.strides[axis] * size_of(view.dtype);
    }
    for (int64_t byte = 0; byte < size_of(view.dtype); ++byte) bytes.push_back(address + byte);
  }
  std::ranges::sort(bytes);
  return bytes;
}

Overlap answer(bool overlaps) { return overlaps ? Overlap::yes : Overlap::no; }

TEST(Overlap, AgreesWithListingEveryByte) {
  for_each_seed(20000, [](Random& random) {
    const Tensor a = random_view(random);
    const Tensor b = random_view(random);
    const auto in_a = sorted_bytes(a);
    const auto in_b = sorted_bytes(b);
    EXPECT_EQ(self_overlap(a), answer(std::ranges::adjacent_find(in_a) != in_a.end()));
    EXPECT_EQ(overlap(a, b), answer(std::ranges::any_of(in_a, [&](int64_t byte) {
                return std::ranges::binary_search(in_b, byte);
              })));
  });
}

TEST(Overlap, SettlesLargeInterleavedViews) {
  constexpr int64_t kMany = 100'000'000;
  const auto every = [](int64_t first, int64_t step) {
    return view_at(first * 4608, DType::fp16, {kMany, 4, 576}, {step * 2304, 576, 1});
  };
  EXPECT_EQ(overlap(every(0, 2), every(1, 2)), Overlap::no);
  EXPECT_EQ(overlap(every(0, 4), every(1, 6)), Overlap::no);
  EXPECT_EQ(overlap(every(0, 4), every(2, 6)), Overlap::yes);
}

TEST(Extent, RefusesWhatWouldOverflow) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_FALSE(extent_of(view_at(0, DType::fp32, {kHuge, kHuge}, {0, 0})));
  EXPECT_FALSE(extent_of(view_at(0, DType::fp32, {0, kHuge, kHuge}, {0, 0, 0})));
  EXPECT_FALSE(extent_of(view_at(0, DType::fp32, {kHuge}, {kHuge})));
  EXPECT_FALSE(extent_of(view_at(0, DType::fp32, {2}, {INT64_MIN})));
  EXPECT_FALSE(extent_of(view_at(0, DType::fp32, {-1}, {1})));
  EXPECT_TRUE(extent_of(view_at(0, DType::fp32, {1, kHuge}, {INT64_MIN, 1})));
}

}  // namespace
}  // namespace latentops::test
