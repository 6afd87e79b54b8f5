#include "ffi/decode/quantized_matmul.h"

#include "ffi/decode/problem.h"

namespace xdnn {
namespace {

bool is_short_float(DType type) { return is_float(type) && type != DType::kF64; }

void take_x(WeightProduct& problem, Array& x, int batch_axes) {
  const Array& result = problem.result;
  require(is_short_float(x.type), "x must be float32, bfloat16 or float16");
  require(batch_axes >= 0 && batch_axes < x.rank(), "x must have the batch axes and one more");
  require(x.rank() == result.rank() &&
              std::equal(x.shape.begin(), x.shape.end() - 1, result.shape.begin()),
          "x and the result may differ only in their last size");
  problem.x = std::move(x);
  problem.batch_axes = batch_axes;
}

// The sizes after the batch axes, of which the array must have `count`.
Dimensions own_sizes(const WeightProduct& problem, const Array& array, int count) {
  require(array.rank() == problem.batch_axes + count, "an array of the weights has the wrong rank");
  for (int axis = 0; axis < problem.batch_axes; ++axis) {
    require(array.shape[axis] == 1 || array.shape[axis] == problem.result.shape[axis],
            "the batch axes of the weights must broadcast to the result's");
  }
  return {array.shape.end() - count, array.shape.end()};
}

Array take_parameter(const DequantizingMatmul& problem, Array& array) {
  require(is_short_float(array.type) || is_byte(array.type) || array.type == DType::kI32,
          "a scale or zero point has an unsupported type");
  const Index sizes[] = {problem.stored_rows(), problem.stored_columns()};
  const auto blocks = own_sizes(problem, array, 2);
  for (int axis = 0; axis < 2; ++axis) {
    require(sizes[axis] == 0 || (blocks[axis] > 0 && sizes[axis] % blocks[axis] == 0),
            "the sizes of a scale or zero point must divide those of the values");
  }
  return std::move(array);
}

void take_values(DequantizingMatmul& problem, Array& values, Integers runs) {
  auto sizes = own_sizes(problem, values, 2);
  require(is_byte(values.type) || (is_nibble(values.type) && sizes[1] % 2 == 0),
          "the values must have 8 bits, or 4 bits and an even last size");
  require(runs.size() == 2 && (runs[0] == 0 || runs[1] == 0) &&
              (runs[1] == 1 || runs[1] % kColumnRunStep == 0),
          "nibble_runs must be a run of rows and 0, or 0 and a run of 1 or of n * 128 columns");
  for (int axis = 0; axis < 2; ++axis) {
    if (runs[axis] == 0) continue;
    require(is_byte(values.type) && runs[axis] > 0 && runs[axis] <= sizes[axis] &&
                sizes[axis] % runs[axis] == 0,
            "a run of nibbles must divide an axis of bytes");
    sizes[axis] *= 2;
  }
  require(sizes[0] == problem.stored_rows() && sizes[1] == problem.stored_columns(),
          "the values must have the last sizes of x and of the result");
  problem.values = std::move(values);
  problem.row_run = runs[0], problem.column_run = runs[1];
  if (problem.column_run == 1) {
    problem.values.type = problem.values.type == DType::kI8 ? DType::kI4 : DType::kU4;
    problem.values.shape.back() = sizes[1], problem.column_run = 0;
  }
}

}  // namespace

DequantizingMatmul DequantizingProduct::decode(Call& call) {
  DequantizingMatmul problem;
  const bool zero_points = call.attribute<bool>("zero_points");
  problem.transposed = call.attribute<bool>("transposed");
  decode_problem(problem, call, 3 + zero_points);
  take_x(problem, call.operands[0], call.operands[1].rank() - 2);
  take_values(problem, call.operands[1], call.attribute<Integers>("nibble_runs"));
  problem.scale = take_parameter(problem, call.operands[2]);
  if (zero_points) problem.zero_point = take_parameter(problem, call.operands[3]);
  return problem;
}

QuantizingMatmul QuantizingProduct::decode(Call& call) {
  QuantizingMatmul problem;
  problem.passes = call.attribute<std::int64_t>("passes");
  require(problem.passes == 1 || problem.passes == 2, "passes must be 1 or 2");
  decode_problem(problem, call, 4);
  take_x(problem, call.operands[0], call.operands[3].rank());
  problem.values = std::move(call.operands[1]);
  problem.scales = std::move(call.operands[2]);
  problem.layer = std::move(call.operands[3]);
  require(problem.values.type == DType::kU8 && problem.scales.type == DType::kBF16 &&
              problem.layer.type == DType::kI32,
          "the values must be uint8, the scales bfloat16 and the layer int32");
  own_sizes(problem, problem.layer, 0);
  const auto values = own_sizes(problem, problem.values, 5);
  const Index layers = values[0], lines = values[3];
  const Index panels = ceil_div(problem.columns(), kCellColumns);
  const Index groups = ceil_div(problem.depth(), kGroupSize);
  require(layers > 0 && (lines == 4 || lines == 8) &&
              values == Dimensions{layers, panels, groups, lines, 4 * kCellColumns},
          "the values must be a stack of matrices, in cells of 4 or 8 lines");
  require(own_sizes(problem, problem.scales, 4) == Dimensions{layers, panels, groups, kCellColumns},
          "there must be a scale for each column of each cell");
  return problem;
}

}  // namespace xdnn
