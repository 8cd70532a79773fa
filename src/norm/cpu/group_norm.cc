// An image is read twice: for its channels' sums, and to be written. It is cut into parts by its
// size alone, whose sums are added in order, so its bits do not depend on threads.
#include <cmath>

#include "cpu/parallel.h"
#include "norm/cpu/kernels.h"
#include "norm/norm.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

constexpr int64_t kMostParts = 64;
constexpr int64_t kLeastPixels = int64_t{4} * kColumnRows;

struct GroupNormPlan {
  GroupNormPlan(const Norm& given, int threads)
      : norm(given),
        sets(given),
        pitch(padded_width(sets.width)),
        parts(std::clamp<int64_t>(sets.pixels / kLeastPixels, 1, kMostParts)),
        part_pixels(round_up(ceil_div(sets.pixels, parts), kColumnRows)),
        workers(workers_for(sets.rows, sets.width * 8, threads)),
        shares_images(std::min(sets.images, parts) < workers ? parts > sets.images
                                                             : parts >= int64_t{4} * workers) {}

  const Norm& norm;
  NormSets sets;
  int64_t pitch;
  int64_t parts;
  int64_t part_pixels;
  int workers;
  // All workers take one image at a time, which keeps it in cache. Otherwise each takes its own.
  bool shares_images;
};

// What is known of one image.
struct Tables {
  Tables(const GroupNormPlan& plan, Arena& arena)
      : pivot(arena.take<float>(plan.pitch)),
        mean(arena.take<float>(plan.pitch)),
        factor(arena.take<float>(plan.pitch)),
        offset(arena.take<float>(plan.pitch)),
        sums(arena.take<double>(2 * plan.parts * plan.pitch)) {}

  float* pivot;  // its first pixel
  float* mean;
  float* factor;
  float* offset;
  double* sums;  // for each part, the channels' sums and then their squares'
};

class Image {
 public:
  Image(const GroupNormPlan& plan, const Tables& tables, int64_t number)
      : plan_(plan), norm_(plan.norm), sets_(plan.sets), tables_(tables), number_(number) {
    read_padded(norm_.x, RowWalk<1>({&norm_.x}, number * sets_.pixels).row(0), tables.pivot);
  }

  void measure(const DenseRows& reader, int64_t first_part, int64_t end_part) const {
    const auto kernel = kernels_for<NormKernels>().column_sums(norm_.x.dtype);
    for (int64_t part = first_part; part < end_part; ++part) {
      double* const sums = tables_.sums + 2 * part * plan_.pitch;
      std::fill_n(sums, 2 * plan_.pitch, 0);
      for_each_batch(reader, part, part + 1, [&](const Rows& x, WrittenRows /*out*/, int count) {
        kernel({x, count, sets_.width, tables_.pivot, sums, sums + plan_.pitch});
      });
    }
  }

  // Fills the tables.
  void conclude() const {
    double* const sums = tables_.sums;
    for (int64_t part = 1; part < plan_.parts; ++part) {
      for (int64_t i = 0; i < 2 * plan_.pitch; ++i) sums[i] += sums[2 * part * plan_.pitch + i];
    }
    fill_padded(norm_.weight, 1, sets_.width, tables_.factor);
    fill_padded(norm_.bias, 0, sets_.width, tables_.offset);
    std::fill_n(tables_.mean, plan_.pitch, 0);
    for (int64_t first = 0; first < sets_.width; first += sets_.span) conclude_group(first);
  }

  void write(const DenseRows& reader, int64_t first_part, int64_t end_part) const {
    const auto kernel = kernels_for<NormKernels>().columns(norm_.x.dtype, norm_.activation);
    const bool streams = output_mode(norm_.out) == StoreMode::stream;
    for_each_batch(reader, first_part, end_part, [&](const Rows& x, WrittenRows out, int count) {
      kernel({x, out, count, sets_.width, tables_.mean, tables_.factor, tables_.offset, streams});
    });
    kernels_for<RowKernels>().fence();
  }

  // Writes again, in float64, the groups for which write() could only put NaN.
  void mend() const {
    for (int64_t first = 0; first < sets_.width; first += sets_.span) {
      if (std::isnan(tables_.factor[first]))
        visit_float(norm_.x.dtype, [&]<class T>(T) { mend_group<T>(first); });
    }
  }

 private:
  // A group that fp32 cannot normalise gets factors of NaN: it has values that are not finite, or
  // squares that have left fp32's range.
  void conclude_group(int64_t first) const {
    const auto pixels = static_cast<double>(sets_.pixels);
    const double origin = tables_.pivot[first];
    double sum = 0;
    double squares = 0;
    for (int64_t c = first; c < first + sets_.span; ++c) {
      const double shift = tables_.pivot[c] - origin;
      sum += tables_.sums[c] + shift * pixels;
      squares += tables_.sums[plan_.pitch + c] + shift * (2 * tables_.sums[c] + shift * pixels);
    }
    const double mean = sum / static_cast<double>(sets_.size());
    const double variance =
        std::max(squares / static_cast<double>(sets_.size()) - mean * mean, 0.0) + norm_.epsilon;
    // What fp32 cannot hold of the mean goes into the offset.
    const auto rough_mean = static_cast<float>(origin + mean);
    const double inverse = 1 / std::sqrt(variance);
    bool is_sound = variance >= 0x1p-100 && variance <= 0x1p120;
    for (int64_t c = first; c < first + sets_.span; ++c) {
      const double factor = tables_.factor[c] * inverse;
      tables_.mean[c] = rough_mean;
      tables_.factor[c] = static_cast<float>(factor);
      tables_.offset[c] =
          static_cast<float>(tables_.offset[c] - (origin - rough_mean + mean) * factor);
      is_sound &= std::isfinite(tables_.factor[c]);
    }
    if (!is_sound) std::fill_n(tables_.factor + first, sets_.span, std::nanf(""));
  }

  // Calls visit(value, channel, result) for the values of a group, for as long as it returns true.
  template <class T, class Visit>
  bool visit_group(int64_t first, Visit visit) const {
    RowWalk<2> walk({&norm_.x, &norm_.out}, number_ * sets_.pixels);
    for (int64_t pixel = 0; pixel < sets_.pixels; ++pixel, walk.advance(1)) {
      for (int64_t c = first; c < first + sets_.span; ++c) {
        const T value = reinterpret_cast<const T*>(walk.row(0))[c * norm_.x.strides[-1]];
        if (!visit(to_float(value), c, reinterpret_cast<T*>(walk.row(1))[c])) return false;
      }
    }
    return true;
  }

  // Measured from its first value, a constant group is exact zeros, whatever its size.
  template <class T>
  void mend_group(int64_t first) const {
    const auto size = static_cast<double>(sets_.size());
    const double origin = tables_.pivot[first];
    double sum = 0;
    const bool is_finite = visit_group<T>(first, [&](double value, int64_t, T&) {
      sum += value - origin;
      return std::isfinite(value);
    });
    if (!is_finite) return;  // Then NaN is the right result.
    const double mean = sum / size;
    double squares = 0;
    visit_group<T>(first, [&](double value, int64_t, T&) {
      squares += (value - origin - mean) * (value - origin - mean);
      return true;
    });
    const double deviation = std::sqrt(squares / size + norm_.epsilon);
    visit_group<T>(first, [&](double value, int64_t c, T& result) {
      const double weight = norm_.weight ? read_value(norm_.weight, c) : 1;
      const double bias = norm_.bias ? read_value(norm_.bias, c) : 0;
      const double normal = (value - origin - mean) / deviation;
      result =
          from_float<T>(static_cast<float>(activated(norm_.activation, normal * weight + bias)));
      return true;
    });
  }

  template <class Visit>
  void for_each_batch(const DenseRows& reader, int64_t first_part, int64_t end_part,
                      Visit visit) const {
    int64_t pixel = first_part * plan_.part_pixels;
    const int64_t end = std::min(end_part * plan_.part_pixels, sets_.pixels);
    for (RowWalk<2> walk({&norm_.x, &norm_.out}, number_ * sets_.pixels + pixel); pixel < end;) {
      const auto count =
          static_cast<int>(std::min({int64_t{kColumnRows}, walk.run(), end - pixel}));
      visit(reader.read(walk.row(0), walk.stride(0), count),
            WrittenRows{walk.row(1), walk.stride(1)}, count);
      walk.advance(count);
      pixel += count;
    }
  }

  const GroupNormPlan& plan_;
  const Norm& norm_;
  const NormSets& sets_;
  const Tables& tables_;
  int64_t number_;
};

struct Reader {
  Reader(const GroupNormPlan& plan, Arena& arena)
      : rows(plan.norm.x, static_cast<int>(std::min<int64_t>(kColumnRows, plan.sets.pixels)),
             arena) {}

  DenseRows rows;
};

struct Loner : Reader {
  Loner(const GroupNormPlan& plan, Arena& arena) : Reader(plan, arena), tables(plan, arena) {}

  Tables tables;
};

}  // namespace

size_t group_norm_workspace(const Norm& norm, int threads) {
  if (norm.x.elements() == 0) return 0;
  const GroupNormPlan plan(norm, threads);
  return plan.shares_images ? bytes_of<Tables>(plan) + plan.workers * bytes_of<Reader>(plan)
                            : plan.workers * bytes_of<Loner>(plan);
}

void group_norm(const Norm& norm, const Context& context) {
  if (norm.x.elements() == 0) return;
  const GroupNormPlan plan(norm, context.threads);
  Arena arena(context.workspace);
  if (!plan.shares_images) {
    return parallel_with<Loner>(plan, arena, context, plan.workers, plan.sets.images,
                                [&](const Loner& own, int64_t begin, int64_t end) {
                                  for (; begin < end; ++begin) {
                                    const Image image(plan, own.tables, begin);
                                    image.measure(own.rows, 0, plan.parts);
                                    image.conclude();
                                    image.write(own.rows, 0, plan.parts);
                                    image.mend();
                                  }
                                });
  }
  const Tables tables(plan, arena);
  for (int64_t number = 0; number < plan.sets.images; ++number) {
    const Image image(plan, tables, number);
    const auto in_parallel = [&](auto pass) {
      parallel_with<Reader>(plan, arena, context, plan.workers, plan.parts,
                            [&](const Reader& own, int64_t begin, int64_t end) {
                              (image.*pass)(own.rows, begin, end);
                            });
    };
    in_parallel(&Image::measure);
    image.conclude();
    in_parallel(&Image::write);
    image.mend();
  }
}

}  // namespace latentops::cpu
