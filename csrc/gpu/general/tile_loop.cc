// The tile loop's set-up.
#include "gpu/general/tile_loop.h"

#include <algorithm>
#include <cstdlib>

namespace xdnn::gpu {
namespace {

AccessPattern choose_access(const Product& product, const Axes& lines, const FactorView& factor,
                            Index Place::* member) {
  const auto distance = [&](const Axes& axes) {
    return axes.empty() ? INT64_MAX : std::abs(axes[0].step.*member);
  };
  const bool along_depth = distance(product.depth) <= distance(lines);
  const Axes& axes = along_depth ? product.depth : lines;
  if (axes.empty() || !has_aligned_runs(product, axes[0], factor, member, 4))
    return {along_depth, 1, false};
  return {along_depth, axes[0].size % 16 == 0 ? 16 : 4,
          has_aligned_runs(product, axes[0], factor, member, 16 / size_of(factor.type))};
}

QuadLayout quad_layout(const Product& product, const SumTarget& output) {
  const Axes& columns = product.columns;
  if (columns.empty() || !output.takes_quads(columns[0]) ||
      (columns.size() > 1 && columns[0].size % 4 != 0))
    return QuadLayout::kScattered;
  const FactorView result = {output.epilogue.result, nullptr, output.epilogue.result_type};
  return has_aligned_runs(product, columns[0], result, &Place::result, 4) ? QuadLayout::kAligned
                                                                          : QuadLayout::kTogether;
}

// The bands are equally wide, so that no work-group is idle.
Index tiles_in_a_band(Index column_tiles) {
  for (Index tiles = 12; tiles >= 4; --tiles) {
    if (column_tiles % tiles == 0) return tiles;
  }
  return column_tiles;
}

// A launch refuses more work-groups than this can divide.
Divisor32 divisor(Index count) { return std::clamp<Index>(count, 1, INT32_MAX); }

}  // namespace

TileTask::TileTask(const PackedProduct& packed, const Product& product, const Operands& operands,
                   int tile_rows, int tile_columns, int tile_depth)
    : operands(operands),
      origin(packed.origin),
      bounds(packed.bounds),
      band_tiles(divisor(tiles_in_a_band(ceil_div(count(product.columns), tile_columns)))),
      row_tiles(divisor(ceil_div(count(product.rows), tile_rows))),
      bands(divisor(ceil_div(count(product.columns), tile_columns) / band_tiles.value)),
      parts(divisor(operands.parts)),
      part_depth(round_up(ceil_div(count(product.depth), operands.parts), tile_depth)),
      groups(ceil_div(count(product.rows), tile_rows) *
             ceil_div(count(product.columns), tile_columns) * operands.parts *
             count(product.batch)),
      lhs_access(choose_access(product, product.rows, operands.lhs, &Place::lhs)),
      rhs_access(choose_access(product, product.columns, operands.rhs, &Place::rhs)),
      layout(quad_layout(product, operands.output)) {}

}  // namespace xdnn::gpu
