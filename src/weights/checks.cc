#include "weights/matrix.h"

namespace latentops::weights {

Dims packed_shape(std::string_view name, const Format& format, int64_t experts, int64_t rows,
                  int64_t columns) {
  if (experts > kMostExperts || rows < 0 || rows > kMostRows || columns < 0 ||
      columns > kMostColumns) {
    refuse(ErrorKind::value, name,
           text("at most ", kMostExperts, " matrices of 0 to ", kMostRows, " rows and 0 to ",
                kMostColumns, " columns"),
           text(Dims{experts, rows, columns}));
  }
  if (columns % format.column_step() != 0) {
    refuse(ErrorKind::value, name,
           text("a width that is a multiple of ", format.column_step(), " for ", format.name),
           text(columns));
  }
  return {experts, ceil_div(rows, kPanelRows), PanelLayout(format, columns).bytes()};
}

namespace {

void check_plain(std::string_view name, const PackedWeight& weight, bool may_be_column_major) {
  const Tensor& data = weight.data;
  if (data.dtype == DType::uint8) refuse(ErrorKind::type, name, "fp16, bf16 or fp32", "uint8");
  require(data.rank() == 2 || data.rank() == 3, name, "shape [N, K] or [E, N, K]", data.shape);
  if (data.shape[-2] != weight.rows || data.shape[-1] != weight.columns) {
    refuse(ErrorKind::value, name, text(weight.rows, " rows and ", weight.columns, " columns"),
           text("shape ", data.shape));
  }
  packed_shape(name, format_of(weight), matrix_count(weight), weight.rows, weight.columns);
  const bool runs_forwards = std::ranges::all_of(data.strides, [](int64_t s) { return s >= 0; });
  const auto is_dense = [&](int axis) { return data.shape[axis] == 1 || data.strides[axis] == 1; };
  require(data.elements() == 0 ||
              (runs_forwards && (is_dense(-1) || (may_be_column_major && is_dense(-2)))),
          name,
          may_be_column_major ? "dense rows or dense columns, and no negative stride"
                              : "a dense last axis, and no negative stride",
          data.strides);
}

void check_is_one(std::string_view name, const PackedWeight& weight) {
  if (matrix_count(weight) != 1)
    refuse(ErrorKind::value, name, "one matrix", text(matrix_count(weight), " of them"));
}

}  // namespace

void check_weight(std::string_view name, const PackedWeight& weight) {
  if (weight.format == WeightFormat::plain)
    return check_plain(name, weight, /*may_be_column_major=*/false);
  const Tensor& data = weight.data;
  check_type(name, data, DType::uint8);
  check_rank(name, data, 3, "[E, panels, bytes], as it was packed");
  const Format& format = format_of(weight.format);
  const Dims shape = packed_shape(name, format, data.shape[0], weight.rows, weight.columns);
  if (data.shape != shape) {
    refuse(ErrorKind::value, name,
           text("shape ", shape, " for ", weight.rows, " x ", weight.columns, " in ", format.name),
           text(data.shape));
  }
  require(data.elements() == 0 || data.strides[2] == 1, name, "a dense last axis", data.strides);
}

void check_matrix(std::string_view name, const PackedWeight& weight) {
  check_weight(name, weight);
  check_is_one(name, weight);
}

void check_matrix_in_either_order(std::string_view name, const PackedWeight& weight) {
  if (weight.format != WeightFormat::plain) return check_matrix(name, weight);
  check_plain(name, weight, /*may_be_column_major=*/true);
  check_is_one(name, weight);
}

void check_head_weights(std::string_view name, const PackedWeight& weight, int64_t heads) {
  check_weight(name, weight);
  const int64_t matrices = matrix_count(weight);
  if (matrices == 1 ? weight.rows % heads == 0 : matrices == heads) return;
  refuse(ErrorKind::value, name,
         text("a matrix, or an equal share of one's rows, for each of x's ", heads, " heads"),
         text(matrices, " of ", weight.rows, " rows"));
}

void check_sizes(std::string_view name, const PackedWeight& weight, const Dims& sizes) {
  const Dims got = {matrix_count(weight), weight.rows, weight.columns};
  if (got == sizes) return;
  const auto shape = [](const Dims& of) { return of[0] == 1 ? Dims{of[1], of[2]} : of; };
  refuse(ErrorKind::value, name, text("shape ", shape(sizes)), text(shape(got)));
}

void check_width(const Tensor& x, std::string_view name, const PackedWeight& weight) {
  if (x.rank() > 0 && x.shape[-1] == weight.columns) return;
  refuse(ErrorKind::value, "x", text("a last axis of ", weight.columns, ", the width of ", name),
         text("shape ", x.shape));
}

}  // namespace latentops::weights
