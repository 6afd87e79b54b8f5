// Finds the steps that are common and cheap enough for a kernel to apply while its values are in
// registers. Every other step goes through a backend's general interpreter of steps.
//
// This is host code. It only sorts steps: each is still applied in its turn, with its own operands.
// Folding `(v - mean) * scale` into `v * scale - mean * scale` would cancel, and turn inf into NaN.
#pragma once

#include <span>
#include <utility>

#include "common/problems/problem.h"

namespace xdnn {

// The usual form of a chain, in order. Any step may be missing, and is then null.
struct FastSteps {
  // (v + bias - mean) * scale * second_scale + shift, with one value for each column. That covers
  // a bias, a batch norm in inference after it, and the two scales of a quantized product.
  const Step *bias = nullptr, *mean = nullptr, *scale = nullptr, *second_scale = nullptr,
             *shift = nullptr;
  std::span<const Step> rest;  // For the interpreter.
  const Step *residual = nullptr, *activation = nullptr, *quantize = nullptr;
};

// For a result that is seen as a matrix, whose columns are its axes from `column_axis` on. None of
// these kinds includes a step with a quantized operand.
class StepMatcher {
 public:
  StepMatcher(const Problem& problem, int column_axis)
      : problem_(problem), column_axis_(column_axis) {}

  // `add`, `sub`, `mul` or `div`, by a value for each column or one for all.
  bool is_column_arithmetic(const Step& step) const {
    return (step.op == Op::kAdd || step.op == Op::kSub || step.op == Op::kMul ||
            step.op == Op::kDiv) &&
           has_column_operands(step);
  }

  // Adds an array that has all the columns. `sum` first scales it by column.
  bool is_residual(const Step& step) const {
    if (step.quantized || (step.op != Op::kAdd && step.op != Op::kSum)) return false;
    return step.operands[0].elements(column_axis_) == problem_.result.elements(column_axis_) &&
           (step.op == Op::kAdd || is_same_in_all_rows(step.operands[1]));
  }

  // A function of the value alone, but for leaky_relu's slope by column.
  bool is_activation(const Step& step) const {
    return (step.operands.empty() || step.op == Op::kLeakyRelu) && has_column_operands(step);
  }

  bool is_quantize(const Step& step) const {
    return step.op == Op::kQuantize && has_column_operands(step);
  }

  // Takes only the steps at the chain's start, and leaves all others in `rest`.
  FastSteps leading_steps() const {
    FastSteps fast = {.rest = problem_.steps};
    std::span<const Step>& rest = fast.rest;
    const auto take_first = [&](Op op) -> const Step* {
      if (rest.empty() || rest.front().op != op || !is_column_arithmetic(rest.front()))
        return nullptr;
      return &std::exchange(rest, rest.subspan(1)).front();
    };
    fast.bias = take_first(Op::kAdd);
    fast.mean = take_first(Op::kSub);
    fast.scale = take_first(Op::kMul);
    fast.second_scale = take_first(Op::kMul);
    fast.shift = take_first(Op::kAdd);
    return fast;
  }

  // Takes those at its end too, as far back as `has_code(step)` says that the backend can apply
  // them in registers.
  template <class HasCode>
  FastSteps split(HasCode has_code) const {
    FastSteps fast = leading_steps();
    std::span<const Step>& rest = fast.rest;
    const auto take_last = [&](bool (StepMatcher::*is_kind)(const Step&) const) -> const Step* {
      if (rest.empty() || !(this->*is_kind)(rest.back()) || !has_code(rest.back())) return nullptr;
      return &std::exchange(rest, rest.first(rest.size() - 1)).back();
    };
    fast.quantize = take_last(&StepMatcher::is_quantize);
    fast.activation = take_last(&StepMatcher::is_activation);
    fast.residual = take_last(&StepMatcher::is_residual);
    return fast;
  }

 private:
  bool is_same_in_all_rows(const Array& operand) const {
    return operand.elements() == operand.elements(column_axis_);
  }

  bool has_column_operands(const Step& step) const {
    for (const Array& operand : step.operands) {
      if (!is_same_in_all_rows(operand)) return false;
    }
    return !step.quantized;
  }

  const Problem& problem_;
  int column_axis_;
};

}  // namespace xdnn
