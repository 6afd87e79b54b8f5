// The contract of the kernels that attention runs between its products. The products themselves are
// the microkernels'. All `Rows` here hold f32 unless a comment says otherwise.
#pragma once

#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

// A cell is this many neighbouring keys, for all rows of a tile. A tile has at most 32 cells.
inline constexpr Index kCellKeys = 32;
inline constexpr Index kMaxTileQueries = 128;

// Turns products into scores, in place: the formula is in common/problems/attention.h.
struct Adjustment {
  Rows scores;
  Rows allowed;  // If it has data, it receives a word of ones for each allowed score, or else 0.
  Index rows;
  Index keys;  // The rest of their last cell becomes -inf, and is not allowed.
  float scale, fill;
  Matrix bias, mask;  // They may lack data, and either stride may be 0.
  bool bias_after_mask;
  // Row m allows at most the columns from `first + m` to `last + m`.
  Index first, last;
  Index row_limit, key_limit;  // Nothing is allowed from these on.
};

// A row for each query, and a column for each key, in whole cells.
struct ScoreTile {
  Rows scores;
  Index rows, cells;
  // A bit for each cell that has been adjusted. The others hold products, which lack the scale.
  std::uint32_t adjusted;
  float scale;
  Rows keep;  // If it has data, what each weight is multiplied by.

  bool in_bf16;  // Whether the microkernel takes bf16. Otherwise results replace their inputs.
};

// What a row has gathered from the keys so far. `total` and `sums` are relative to `largest`.
struct RunningRows {
  float *largest, *total;  // With room for whole vectors.
  Rows sums;
  Index depth;  // The columns of `sums` that hold something yet.
};

// In bf16, `pairs` are laid out as a microkernel's B, and are zero from `rows` to `padded_rows`.
struct GradientTile {
  Rows dweights;  // The products of doutput and the values.
  Rows allowed;   // From the `Adjustment`.
  // For each row. `delta` is the product of doutput and the output.
  const float *largest, *inverse_total, *delta;
  Rows weight_pairs, dscores, dscore_pairs;
  Index padded_rows;
  Rows dbias;  // If it has data, it receives the gradient of the bias.
  bool bias_after_mask;
};

// Rounds `from` times a factor to a float type.
struct RowStore {
  Rows to;
  DType type;
  Rows remainders = {};  // If it has data, it receives what the rounding lost, in bf16.
  Rows from;
  Index rows, columns;
  float factor = 1;
  const float* row_factors = nullptr;  // If set, these take the place of `factor`.
};

struct ValueRange {
  float low, high;
};

struct AttentionKernels {
  void (*adjust)(const Adjustment&);
  // Writes `factor` where a boolean is set and 0 elsewhere, in whole vectors.
  void (*widen_flags)(Rows to, const Matrix& flags, Index rows, Index columns, float factor);
  // Brings the running rows up to date with a tile, and writes exp(score - largest) * keep. What
  // remains is to add these weights times the values to the sums.
  void (*weigh)(const ScoreTile&, const RunningRows&, Rows weights);
  // From the scores to the weights, and from their gradient to that of the scores.
  void (*differentiate)(const ScoreTile&, const GradientTile&);

  // The product of each row of `a` with that of `b + remainder`. The first two have one float type.
  // The last is bf16, and may lack data. Where a row's `inverse_totals` is 1, one key has all the
  // weight. The sum then runs in the order of the f32 microkernel, so that it cancels that key's
  // dweight exactly.
  void (*multiply_rows)(float* to, const Matrix& a, const Matrix& b, const Matrix& remainder,
                        const float* inverse_totals, Index rows, Index columns);
  // to += from
  void (*add_rows)(Rows to, Rows from, Index rows, Index columns);
  void (*store_rows)(const RowStore&);
  // Of a float matrix with contiguous rows. A NaN makes it infinite at both ends.
  ValueRange (*value_range)(const Matrix&, Index rows, Index columns);
};

}  // namespace xdnn::cpu
