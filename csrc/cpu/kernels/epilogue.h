// Takes finished sums through the steps and into the result, a patch at a time. Each step is one
// pass over the patch, which stays in the first-level cache.
#pragma once

#include "common/philox.h"
#include "cpu/kernels/math.h"
#include "cpu/kernels/movers.h"

namespace xdnn::cpu {
namespace {

constexpr Index kPatchRows = 16, kPatchColumns = 256, kPatchValues = 2048;

template <class Real>
struct Patch {
  static constexpr DType kType = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;
  Real* rows[kPatchRows];
  const Index* result_rows;
  Index row_count, column, columns, padded_columns;
};

// An operand's values over a patch. Whole vectors can be read from `rows[m] + n * step`.
template <class Real>
struct PatchOperand {
  const Real* rows[kPatchRows];
  Index step;
  alignas(kVectorBytes) Real storage[kPatchValues];

  XDNN_INLINE Vector<Real> at(Index m, Index n) const { return load<Vector<Real>>(rows[m] + n * step); }

  void fetch(const StepOperand& operand, const Patch<Real>& patch) {
    step = operand.column_stride;
    const bool in_place = step && operand.type == patch.kType && patch.columns == patch.padded_columns;
    const Index size = size_of(operand.type);
    const Byte* previous = nullptr;
    for (Index m = 0; m < patch.row_count; ++m) {
      const Index offset = operand.row_offset(patch.result_rows[m]) + patch.column * step;
      const Byte* source = operand.data + offset * size;
      Real* own = storage + m * patch.padded_columns;
      if (in_place) {
        rows[m] = reinterpret_cast<const Real*>(source);
      } else if (source == previous) {
        rows[m] = rows[m - 1];
      } else {
        const Matrix values = {source, operand.type, 0, 1};
        if (step) store(own + patch.padded_columns - kLanes<Real>, Vector<Real>{});
        convert({reinterpret_cast<Byte*>(own), 0}, patch.kType, values, 1, step ? patch.columns : 1);
        if (!step) store(own, splat(*own));
        rows[m] = own;
      }
      previous = source;
    }
  }

  // From values, scale and zero point. `scratch` is overwritten.
  void dequantize(const StepOperand* parts, const Patch<Real>& patch, PatchOperand& scratch) {
    const auto combine = [&](const StepOperand& part, auto formula) {
      scratch.fetch(part, patch);
      for (Index m = 0; m < patch.row_count; ++m) {
        Real* own = storage + m * patch.padded_columns;
        for (Index n = 0; n < patch.columns; n += kLanes<Real>) {
          store(own + n, formula(own + n, scratch.at(m, n)));
        }
        rows[m] = own;
      }
    };
    using V = Vector<Real>;
    combine(parts[0], [](const Real*, V values) { return values; });
    combine(parts[2], [](const Real* own, V zero) { return load<V>(own) - zero; });
    combine(parts[1], [](const Real* own, V scale) { return load<V>(own) * scale; });
    step = 1;
  }
};

template <class Real, Op kOp, int Operands>
[[gnu::flatten, gnu::noinline]] void apply_step(const Patch<Real>& patch, const PatchOperand<Real>& a, const PatchOperand<Real>& b) {
  using V = Vector<Real>;
  const Index columns = patch.columns, a_step = Operands > 0 ? a.step : 0, b_step = Operands > 1 ? b.step : 0;
  for (Index m = 0; m < patch.row_count; ++m) {
    Real* row = patch.rows[m];
    const Real *first = Operands > 0 ? a.rows[m] : row, *second = Operands > 1 ? b.rows[m] : row;
    for (Index n = 0; n < columns; n += kLanes<Real>) {
      const V x = load<V>(first + n * a_step), y = load<V>(second + n * b_step);
      store(row + n, apply_op<Math<Real>>(kOp, load<V>(row + n), x, y));
    }
  }
}

XDNN_INLINE Words multiply_high(Words words, std::uint32_t factor) {
  using Pairs = Vector<std::uint64_t>;
  const auto times = [&](Pairs even) {
#if defined(__AVX512F__)
    return Pairs(_mm512_mul_epu32(__m512i(even), __m512i(splat(factor))));
#elif defined(__AVX2__)
    return Pairs(_mm256_mul_epu32(__m256i(even), __m256i(splat(factor))));
#else
    return (even & 0xffffffff) * factor;
#endif
  };
  return Words(times(Pairs(words)) >> 32 | (times(Pairs(words) >> 32) & 0xffffffff00000000));
}

// The random word of each of `count` elements whose indices are `first + n * stride`. It returns a
// pointer into `buffer`.
inline const std::uint32_t* random_words(std::uint32_t* buffer, std::uint64_t first,
                                         std::uint64_t stride, Index count, std::uint32_t key0,
                                         std::uint32_t key1) {
  // Neighbouring elements share a counter, and use all four of its words.
  const bool dense = stride == 1;
  const Index skipped = dense ? Index(first & 3) : 0;
  const Index counters = dense ? ceil_div(skipped + count, 4) : count;
  for (Index done = 0; done < counters; done += kWordLanes) {
    Words words[4] = {};
    for (int lane = 0; lane < kWordLanes; ++lane) {
      const std::uint64_t counter = (first + (done + lane) * (dense ? 4 : stride)) >> 2;
      words[0][lane] = std::uint32_t(counter);
      words[1][lane] = std::uint32_t(counter >> 32);
    }
    philox(words, key0, key1, [](Words x, std::uint32_t factor) { return multiply_high(x, factor); });
    if (dense) {
      const Rows interleaved = {reinterpret_cast<Byte*>(buffer + 4 * done), 16};
      transpose_by_word<4>(interleaved, reinterpret_cast<Byte*>(words), kVectorBytes, 4, kWordLanes);
    } else {
      for (int lane = 0; lane < kWordLanes; ++lane) {
        buffer[done + lane] = words[(first + (done + lane) * stride) & 3][lane];
      }
    }
  }
  return buffer + skipped;
}

template <class Real>
void apply_dropout(const StepOperand* operands, const Patch<Real>& patch, PatchOperand<Real>& rates) {
  rates.fetch(operands[0], patch);
  for (Index m = 0; m < patch.row_count; ++m) {
    const Index result_row = patch.result_rows[m];
    // Under vmap with a single column, the key and the rate can change from one column to the next.
    bool uniform = true;
    for (int i = 0; i < kDropoutOperands; ++i) uniform &= operands[i].column_stride == 0;
    const Index count = uniform ? patch.columns : 1;
    for (Index n = 0; n < patch.columns; n += count) {
      const auto position = [&](const StepOperand& operand) {
        return operand.row_offset(result_row) + (patch.column + n) * operand.column_stride;
      };
      const auto word = [&](int i) { return load<std::uint32_t>(operands[i].data + 4 * position(operands[i])); };
      const StepOperand& index = operands[kDropoutOperands];
      const std::uint64_t first = (std::uint64_t{word(4)} << 32 | word(3)) + position(index);
      std::uint32_t buffer[kPatchColumns + 8 * kWordLanes];
      const auto* words = random_words(buffer, first, index.column_stride, count, word(1), word(2));
      const Real rate = rates.rows[m][n * rates.step], kept = 1 - rate;
      const bool any = float(rate) < 1;
      const std::uint32_t threshold = any ? dropout_threshold(float(rate)) : 0;
      Real* row = patch.rows[m] + n;
      for (Index i = 0; i < count; ++i) {
        const Real scaled = row[i] / kept;
        row[i] = any & (words[i] >= threshold) ? scaled : 0;
      }
    }
  }
}

template <class Real>
void apply_steps(const Epilogue& epilogue, const Patch<Real>& patch) {
  PatchOperand<Real> a, b;
  for (const StepView* step = epilogue.steps; step != epilogue.steps + epilogue.step_count; ++step) {
    const auto fetch = [&](int count) {
      if (step->quantized) {
        a.dequantize(step->operands, patch, b);
      } else if (count > 0) {
        a.fetch(step->operands[0], patch);
      }
      if (count > 1) b.fetch(step->operands[step->quantized ? 3 : 1], patch);
    };
    switch (step->op) {
#define XDNN_CASE(op, name, operands)                \
  case Op::op:                                       \
    fetch(operands);                                 \
    apply_step<Real, Op::op, operands>(patch, a, b); \
    break;
      XDNN_OPS(XDNN_CASE)
#undef XDNN_CASE
      case Op::kDropout:
        apply_dropout(step->operands, patch, a);
    }
  }
}

template <class Real>
[[gnu::flatten, gnu::noinline]] void store_patch(Rows to, DType type, const Patch<Real>& patch) {
  with_type(type, [&](auto tag) {
    constexpr DType kType = tag();
    for (Index m = 0; m < patch.row_count; ++m) {
      Byte* target = to[patch.result_rows[m]] + patch.column * size_of(kType);
      const Real* row = patch.rows[m];
      for_vectors<kLanes<Real>>(patch.columns, [&](Index n, auto count) {
        store_as<Real, kType>(target + n * size_of(kType), load<Vector<Real>>(row + n), count);
      });
    }
  });
}

// Removes the zero point's share from integer sums, and converts them unless they are the result.
inline void finish_integers(const Sums& sums, bool to_float) {
  for (Index m = 0; m < sums.row_count; ++m) {
    Byte* row = sums.rows[m];
    const std::uint32_t zero = sums.row_zeros ? sums.row_zeros[m] : 0;
    for (Index n = 0, columns = sums.columns; n < columns; n += kWordLanes) {
      Words values = load<Words>(row + 4 * n);
      if (zero) values -= zero * load<Words>(sums.column_sums + n);
      store(row + 4 * n, to_float ? Words(__builtin_convertvector(Ints(values), Floats)) : values);
    }
  }
}

template <class Real>
void finish_patches(const Epilogue& epilogue, const Sums& sums, DType stored_as) {
  Patch<Real> patch;
  for (Index first = 0; first < sums.columns; first += kPatchColumns) {
    patch.column = sums.column + first;
    patch.columns = smaller(sums.columns - first, kPatchColumns);
    patch.padded_columns = round_up(patch.columns, kLanes<Real>);
    const Index height = smaller(kPatchValues / patch.padded_columns, kPatchRows);
    for (Index row = 0; row < sums.row_count; row += height) {
      patch.row_count = smaller(sums.row_count - row, height);
      patch.result_rows = sums.result_rows + row;
      for (Index m = 0; m < patch.row_count; ++m) {
        patch.rows[m] = reinterpret_cast<Real*>(sums.rows[row + m]) + first;
      }
      if (epilogue.accumulator.data) store_patch(epilogue.accumulator, epilogue.accumulator_type, patch);
      apply_steps(epilogue, patch);
      store_patch(epilogue.result, stored_as, patch);
    }
  }
}

void finish(const Epilogue& epilogue, const Sums& sums) {
  if (sums.type == DType::kF64) return finish_patches<double>(epilogue, sums, epilogue.result_type);
  const bool integers = sums.type == DType::kI32;
  const bool exact = integers && epilogue.result_type == DType::kI32 && epilogue.step_count == 0;
  if (integers) finish_integers(sums, !exact);
  // Stored as f32, exact integers keep their bits.
  finish_patches<float>(epilogue, sums, exact ? DType::kF32 : epilogue.result_type);
}

}  // namespace
}  // namespace xdnn::cpu
