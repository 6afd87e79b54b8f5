// Takes sums through a whole chain in one pass. Four vectors at a time, two from each of two
// rows, stay in registers while a small interpreter runs the steps, so that choosing a step and its
// operand's type costs little beside the arithmetic.
#pragma once

#include "cpu/kernels/simd/math.h"

namespace xdnn::cpu {
namespace {

constexpr Index kQuadColumns = 2 * kWordLanes;

// The left and right vector of the upper row, and then those of the lower.
struct Quad {
  Floats at[4];
};

// Where an array has its first value in each of the two rows.
struct TwoRows {
  enum Form : int { kF32, kBF16, kF16, kConstant };

  Byte *upper, *lower;
  Form form;
  float constants[2];  // For an operand with one value in each row.

  XDNN_INLINE Index value_bytes() const { return form == kF32 ? 4 : 2; }

  XDNN_INLINE TwoRows from(Index column) const {
    return {upper + column * value_bytes(), lower + column * value_bytes(), form, {}};
  }

  template <DType Type>
  XDNN_INLINE Quad load_as_type(Index column) const {
    const auto values = [&](const Byte* row, Index vector) {
      return load_as<float, Type>(row + (column + vector * kWordLanes) * size_of(Type), kWordLanes);
    };
    return {values(upper, 0), values(upper, 1), values(lower, 0), values(lower, 1)};
  }

  XDNN_INLINE Quad load(Index column) const {
    if (form == kF32) return load_as_type<DType::kF32>(column);
    if (form == kBF16) return load_as_type<DType::kBF16>(column);
    if (form == kF16) return load_as_type<DType::kF16>(column);
    return {splat(constants[0]), splat(constants[0]), splat(constants[1]), splat(constants[1])};
  }

  template <DType Type>
  XDNN_INLINE void store_as_type(Index column, const Quad& v) const {
    Byte *first = upper + column * size_of(Type), *second = lower + column * size_of(Type);
    store_pair<Type>(first, v.at[0], v.at[1]);
    store_pair<Type>(second, v.at[2], v.at[3]);
  }

  XDNN_INLINE void store(Index column, const Quad& v) const {
    if (form == kF32) return store_as_type<DType::kF32>(column, v);
    if (form == kBF16) return store_as_type<DType::kBF16>(column, v);
    store_as_type<DType::kF16>(column, v);
  }
};

// A step, or else the store of the kept value or of the result.
struct Instruction {
  bool stores;
  Op op;
  TwoRows array;
  float factor;  // Of "sum".
};

template <Op kOp, int Operands>
XDNN_INLINE void apply_to_quad(Quad& v, const Instruction& step, Index column) {
  const Quad a = Operands > 0 ? step.array.load(column) : Quad{};
  const Floats b = Operands > 1 ? splat(step.factor) : Floats{};
  XDNN_UNROLL
  for (int i = 0; i < 4; ++i) v.at[i] = apply_op<Math<float>>(kOp, v.at[i], a.at[i], b);
}

// For at least kQuadColumns. A ragged end overlaps the columns before it, and stores them again.
[[gnu::flatten, gnu::noinline]] inline void run_instructions(const TwoRows& sums,
                                                             const Instruction* first,
                                                             const Instruction* end,
                                                             Index columns) {
  for (Index done = 0; done < columns; done += kQuadColumns) {
    const Index column = smaller(done, columns - kQuadColumns);
    Quad v = sums.load(column);
    for (const Instruction* step = first; step != end; ++step) {
      if (step->stores) {
        step->array.store(column, v);
        continue;
      }
      switch (step->op) {
#define XDNN_CASE(op, operands)                        \
  case Op::op:                                         \
    apply_to_quad<Op::op, operands>(v, *step, column); \
    break;
        XDNN_REGISTER_OPS(XDNN_CASE)
#undef XDNN_CASE
        default:
          __builtin_unreachable();
      }
    }
  }
}

// Takes fewer than kQuadColumns, from `column` on, through padded copies.
inline void run_on_short_rows(const TwoRows& rows, const Instruction* first, const Instruction* end,
                              Index column, Index columns) {
  Instruction copies[kMostRegisterSteps + 2];
  Quad padded[kMostRegisterSteps + 3];
  const auto copy = [&](const TwoRows& to, const TwoRows& from) {
    const Index bytes = columns * to.value_bytes(), head = smaller(bytes, kVectorBytes);
    const auto copy_row = [&](Byte* target, const Byte* source) {
      Simd::copy_few(target, source, head);
      Simd::copy_few(target + head, source + head, bytes - head);
    };
    copy_row(to.upper, from.upper), copy_row(to.lower, from.lower);
  };
  const auto pad = [&](TwoRows& array, Quad& room, bool is_read) {
    if (!array.upper) return;
    const TwoRows original = array.from(column);
    array.upper = reinterpret_cast<Byte*>(room.at), array.lower = array.upper + 2 * kVectorBytes;
    if (is_read) room = {}, copy(array, original);
  };
  const Index count = end - first;
  TwoRows sums = rows;
  copies[0] = *first;  // There always is one, which GCC cannot tell.
  pad(sums, padded[count], true);
  for (Index i = 0; i < count; ++i) pad((copies[i] = first[i]).array, padded[i], !first[i].stores);
  run_instructions(sums, copies, copies + count, kQuadColumns);
  for (Index i = 0; i < count; ++i) {
    if (first[i].stores) copy(first[i].array.from(column), copies[i].array);
  }
}

XDNN_INLINE TwoRows::Form form_of(DType type) {
  return type == DType::kF32    ? TwoRows::kF32
         : type == DType::kBF16 ? TwoRows::kBF16
                                : TwoRows::kF16;
}

XDNN_INLINE float value_at(const StepOperand& operand, Index offset) {
  const Byte* from = operand.data + offset * size_of(operand.type);
  if (operand.type == DType::kF32) return load<float>(from);
  const Halves half = {load<std::uint16_t>(from)};
  return (operand.type == DType::kBF16 ? Simd::from_bf16(half) : Simd::from_f16(half))[0];
}

XDNN_INLINE void aim(TwoRows& array, const StepOperand& operand, Index upper, Index lower,
                     Index column) {
  const Index offsets[] = {operand.row_offset(upper), operand.row_offset(lower)};
  if (operand.column_stride == 0) {
    for (int i = 0; i < 2; ++i) array.constants[i] = value_at(operand, offsets[i]);
    return;
  }
  Byte* const data = const_cast<Byte*>(operand.data);
  array.upper = data + (offsets[0] + column) * array.value_bytes();
  array.lower = data + (offsets[1] + column) * array.value_bytes();
}

// For an epilogue that is `in_registers`.
inline void finish_in_registers(const Epilogue& epilogue, const Sums& sums) {
  Instruction program[kMostRegisterSteps + 2], *end = program, *keep = nullptr;
  // The operands that differ from row to row, and their instructions.
  struct {
    const StepOperand* operand;
    TwoRows* array;
  } moving[kMostRegisterSteps], *moving_end = moving;
  const auto store_of = [](DType type) {
    return Instruction{true, {}, {{}, {}, form_of(type), {}}, 0};
  };
  // If the result overwrites an operand, no column may be computed twice.
  bool may_overlap = true;
  for (Index index = 0;; ++index) {
    if (epilogue.accumulator.data && index == epilogue.kept_after)
      *(keep = end++) = store_of(epilogue.accumulator_type);
    if (index == epilogue.step_count) break;
    const StepView* step = epilogue.steps + index;
    Instruction& next = *end++ = {false, step->op, {{}, {}, TwoRows::kConstant, {}}, 0};
    if (step->operand_count == 0) continue;
    const StepOperand& operand = step->operands[0];
    may_overlap &= operand.data != epilogue.result.data;
    if (operand.column_stride) next.array.form = form_of(operand.type);
    if (operand.axis_count) {
      *moving_end++ = {&operand, &next.array};
    } else {
      aim(next.array, operand, 0, 0, sums.column);
    }
    if (step->operand_count > 1) next.factor = value_at(step->operands[1], 0);
  }
  TwoRows& result = (*end++ = store_of(epilogue.result_type)).array;

  for (Index m = 0; m < sums.row_count; m += 2) {
    const Index second = smaller(m + 1, sums.row_count - 1);
    const Index upper = sums.result_rows[m], lower = sums.result_rows[second];
    const auto aim_at = [&](TwoRows& array, Rows rows) {
      const Index offset = sums.column * array.value_bytes();
      array.upper = rows[upper] + offset, array.lower = rows[lower] + offset;
    };
    aim_at(result, epilogue.result);
    if (keep) aim_at(keep->array, epilogue.accumulator);
    for (auto* each = moving; each != moving_end; ++each)
      aim(*each->array, *each->operand, upper, lower, sums.column);
    TwoRows rows = {sums.rows[m], sums.rows[second], form_of(sums.type), {}};
    Index columns = sums.columns;
    if (may_overlap && second == m && columns >= 2 * kQuadColumns) {
      // The last of an odd count of rows. Its right half stands for the lower row.
      const Index shift = columns / kQuadColumns / 2 * kQuadColumns;
      rows.lower += shift * rows.value_bytes(), columns -= shift;
      for (Instruction* each = program; each != end; ++each) {
        if (each->array.lower) each->array.lower += shift * each->array.value_bytes();
      }
    }
    const Index ragged = may_overlap && columns >= kQuadColumns ? 0 : columns % kQuadColumns;
    if (ragged < columns) run_instructions(rows, program, end, columns - ragged);
    if (ragged > 0) run_on_short_rows(rows, program, end, columns - ragged, ragged);
  }
}

}  // namespace
}  // namespace xdnn::cpu
