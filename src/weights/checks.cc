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

void check_weight(std::string_view name, const PackedWeight& weight) {
  const Tensor& data = weight.data;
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
  if (weight.data.shape[0] != 1)
    refuse(ErrorKind::value, name, "one matrix", text(weight.data.shape[0], " of them"));
}

void check_width(const Tensor& x, std::string_view name, const PackedWeight& weight) {
  if (x.rank() > 0 && x.shape[-1] == weight.columns) return;
  refuse(ErrorKind::value, "x", text("a last axis of ", weight.columns, ", the width of ", name),
         text("shape ", x.shape));
}

}  // namespace latentops::weights
