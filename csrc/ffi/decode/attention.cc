#include "ffi/decode/attention.h"

#include <algorithm>

#include "ffi/decode/problem.h"

namespace xdnn {
namespace {

constexpr std::pair<const char*, Array Attention::*> kOptionalInputs[] = {
    {"bias", &Attention::bias},
    {"mask", &Attention::mask},
    {"keep", &Attention::keep},
    {"query_lengths", &Attention::query_lengths},
    {"key_lengths", &Attention::key_lengths}};

bool has_floats(const Array& array) { return is_float(array.type) && array.type != DType::kF64; }

bool fits(const Dimensions& shape, const Dimensions& full) {
  return std::ranges::equal(shape, full,
                            [](Index size, Index to) { return size == 1 || size == to; });
}

Dimensions with_depth(const Array& array, Index depth) {
  Dimensions shape = array.shape;
  shape.back() = depth;
  return shape;
}

void decode_attributes(Attention& problem, const Call& call) {
  const auto axis = call.attribute<std::int64_t>("length_axis");
  require(axis >= 0 && axis < problem.query.rank() - 1,
          "length_axis must be an axis of the query, and not its last");
  problem.length_axis = int(axis);
  problem.scale = call.attribute<float>("scale");
  problem.fill = call.attribute<float>("fill");
  problem.keep_scale = call.attribute<float>("keep_scale");
  problem.bias_after_mask = call.attribute<bool>("bias_after_mask");

  const auto window = call.attribute<Integers>("window");
  const auto is_in_range = [](Index side) { return side >= -(1LL << 56) && side <= 1LL << 56; };
  require(window.size() == 2 && std::ranges::all_of(window, is_in_range),
          "the window must be two numbers from -2^56 to 2^56");
  problem.left = window[0], problem.right = window[1];
}

void check_factors(const Attention& problem) {
  const Array &query = problem.query, &key = problem.key, &value = problem.value;
  require(has_floats(query) && has_floats(key) && has_floats(value),
          "query, key and value must be float32, bfloat16 or float16");
  require(key.rank() == query.rank() && key.shape.back() == problem.depth() &&
              fits(problem.batch_of(key), problem.batch_of(query)),
          "the key must have the query's rank and depth, and broadcast along its batch axes");
  require(value.rank() == key.rank() && with_depth(value, problem.depth()) == key.shape,
          "the value must have the key's shape, apart from the depth");
}

void check_optional(const Attention& problem, const Call& call) {
  const Dimensions batch = problem.batch_of(problem.query);
  Dimensions scores = batch;
  scores.append({problem.queries(), problem.keys()});
  for (const auto& [name, member] : kOptionalInputs) {
    if (!call.attribute<bool>(name)) continue;
    const Array& array = problem.*member;
    if (std::string_view(name).ends_with("lengths")) {
      require(array.type == DType::kI32 && fits(array.shape, batch),
              "lengths must be int32, and broadcast to the batch axes");
      continue;
    }
    require(member == &Attention::bias ? has_floats(array) : array.type == DType::kBool,
            "the bias must be float32, bfloat16 or float16, and mask and keep bool");
    require(fits(array.shape, scores),
            "bias, mask and keep must broadcast to the batch axes, the queries and the keys");
  }
}

// Takes the inputs and the first result. `saved` more operands follow the inputs.
Attention decode_inputs(Call& call, std::size_t saved, std::size_t results) {
  std::size_t count = 3;
  for (const auto& [name, member] : kOptionalInputs) count += call.attribute<bool>(name);
  Attention problem;
  require(call.results.size() == results, "the number of results is wrong");
  decode_problem(problem, call, count + saved, results);
  require(problem.steps.empty(), "attention takes no steps");
  require(has_floats(problem.result), "the result must be float32, bfloat16 or float16");
  auto operand = call.operands.begin();
  for (Array* array : {&problem.query, &problem.key, &problem.value})
    *array = std::move(*operand++);
  for (const auto& [name, member] : kOptionalInputs) {
    if (call.attribute<bool>(name)) problem.*member = std::move(*operand++);
  }
  decode_attributes(problem, call);
  check_factors(problem);
  check_optional(problem, call);
  return problem;
}

void check_output(const Attention& problem, bool has_remainder) {
  require(has_floats(problem.output) &&
              problem.output.shape == with_depth(problem.query, problem.value_depth()),
          "the output must hold floats, and have the query's shape with the value's depth");
  require(problem.statistics.type == DType::kF32 &&
              problem.statistics.shape == with_depth(problem.query, 2),
          "the statistics must be float32, and have the query's shape with a depth of 2");
  require(!has_remainder ||
              (problem.output.type != DType::kF32 && problem.remainder.type == DType::kBF16 &&
               problem.remainder.shape == problem.output.shape),
          "a remainder must be bfloat16, and have the shape of an output of 16 bits");
}

bool is_like(const Array& array, const Array& other) {
  return array.type == other.type && array.shape == other.shape;
}

}  // namespace

Attention AttentionForward::decode(Call& call) {
  const bool has_remainder = call.attribute<bool>("remainder");
  Attention problem = decode_inputs(call, 0, 2 + has_remainder);
  problem.output = problem.result;
  problem.statistics = std::move(call.results[1]);
  if (has_remainder) problem.remainder = std::move(call.results[2]);
  check_output(problem, has_remainder);
  return problem;
}

Attention AttentionBackward::decode(Call& call) {
  const bool has_dbias = call.attribute<bool>("bias") && call.results.size() == 4;
  const bool has_remainder = call.attribute<bool>("remainder");
  Attention problem = decode_inputs(call, 3 + has_remainder, 3 + has_dbias);
  problem.backward = true;
  const auto saved = call.operands.end() - 3 - has_remainder;
  problem.output = std::move(saved[0]), problem.statistics = std::move(saved[1]);
  if (has_remainder) problem.remainder = std::move(saved[2]);
  problem.doutput = std::move(call.operands.back());
  check_output(problem, has_remainder);
  problem.dkey = std::move(call.results[1]);
  problem.dvalue = std::move(call.results[2]);
  require(is_like(problem.doutput, problem.output), "doutput must be like the output");
  require(problem.result.shape == problem.query.shape && is_like(problem.dkey, problem.key) &&
              is_like(problem.dvalue, problem.value),
          "dquery must have the query's shape, and dkey and dvalue be like the key and the value");
  if (!has_dbias) return problem;
  problem.dbias = std::move(call.results[3]);
  const Dimensions& shape = problem.dbias.shape;
  require(problem.dbias.type == DType::kF32 && shape == problem.bias.shape,
          "dbias must be float32, and have the shape of the bias");
  require((shape.end()[-2] != 1 && shape.back() != 1) ||
              Dimensions(shape.begin(), shape.end() - 2) == problem.batch_of(problem.query),
          "a dbias of one query or one key must have all of the batch");
  return problem;
}

}  // namespace xdnn
