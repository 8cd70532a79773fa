// Packed weights and their products, one value at a time.
#pragma once

#include "core/elements.h"
#include "weights/matrix.h"

namespace latentops::weights {

// In fp32, as the formats define it.
float value_at(const Matrices& matrices, int64_t expert, int64_t row, int64_t column);

// Rows [first_row, first_row + rows) of one matrix, times x.
Row product(const Matrices& matrices, int64_t expert, int64_t first_row, int64_t rows, Row x,
            Activations activations);

}  // namespace latentops::weights
