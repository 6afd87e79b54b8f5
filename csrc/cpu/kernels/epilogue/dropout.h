// The dropout step.
#pragma once

#include "common/philox.h"
#include "cpu/kernels/epilogue/patch.h"

namespace xdnn::cpu {
namespace {

XDNN_INLINE Words multiply_high(Words words, std::uint32_t factor) {
  using Pairs = Vector<std::uint64_t>;
  const auto times = [&](Pairs even) { return Simd::multiply_low_words(even, factor); };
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
    philox(words, key0, key1,
           [](Words x, std::uint32_t factor) { return multiply_high(x, factor); });
    if (dense) {
      const Rows interleaved = {reinterpret_cast<Byte*>(buffer + 4 * done), 16};
      transpose_by_word<4>(interleaved, reinterpret_cast<Byte*>(words), kVectorBytes, 4,
                           kWordLanes);
    } else {
      for (int lane = 0; lane < kWordLanes; ++lane) {
        buffer[done + lane] = words[(first + (done + lane) * stride) & 3][lane];
      }
    }
  }
  return buffer + skipped;
}

template <class Real>
void apply_dropout(const StepOperand* operands, const Patch<Real>& patch,
                   PatchOperand<Real>& rates) {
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
      const auto word = [&](int i) {
        return load<std::uint32_t>(operands[i].data + 4 * position(operands[i]));
      };
      const StepOperand& index = operands[kDropoutOperands];
      const std::uint64_t first = (std::uint64_t{word(4)} << 32 | word(3)) + position(index);
      std::uint32_t buffer[kPatchColumns + 8 * kWordLanes];
      const auto* words = random_words(buffer, first, index.column_stride, count, word(1), word(2));
      const Real rate = rates.row(m)[n * rates.step], kept = 1 - rate;
      const bool any = float(rate) < 1;
      const std::uint32_t threshold = any ? dropout_threshold(float(rate)) : 0;
      Real* row = patch.rows[m] + n;
      for (Index i = 0; i < count; ++i) {
        const Real scaled = row[i] / kept;
        row[i] = (any & (words[i] >= threshold)) ? scaled : 0;
      }
    }
  }
}

}  // namespace
}  // namespace xdnn::cpu
