#include "gpu/general/plan.h"

#include <algorithm>

#include "gpu/general/reach.h"

namespace xdnn::gpu {
namespace {

// Products of 8-bit integers less their zero points are at most 510^2, so this many fit in 32 bits.
constexpr Index kMaxIntegerDepth = 1 << 13;
// A float sum of many more terms would lose the last ones to rounding.
constexpr Index kMaxFloatDepth = 1 << 18;
constexpr Index kShortestPart = 256;
// Copying an element to a tile's panel takes about as long as this many multiplications.
constexpr double kLoadCost = 16;

Index tile_count(const Product& product, const TileKernel& kernel) {
  return count(product.batch) * ceil_div(count(product.rows), kernel.rows) *
         ceil_div(count(product.columns), kernel.columns);
}

bool has_vectors(const Product& product, const Axes& lines, const Factor& factor,
                 Index Place::* member) {
  const FactorView view = {placeholder_address(), nullptr, factor.type};
  const auto along = [&](const Axes& axes) {
    return !axes.empty() &&
           has_aligned_runs(product, axes[0], view, member, 16 / size_of(factor.type));
  };
  return along(product.depth) || along(lines);
}

double cost_of(const Product& product, Index depth, const TileKernel& kernel, bool vectors) {
  const double step = kernel.rows * kernel.columns + kLoadCost * (kernel.rows + kernel.columns);
  return double(tile_count(product, kernel)) * double(round_up(depth, kernel.depth)) * step /
         (vectors ? kernel.speed : kernel.unaligned_speed);
}

// Parts keep all cores busy, and even out their shares, but each writes its sums once more.
Index best_parts(Index tiles, Index depth, const TileKernel& kernel) {
  // To start a tile and to write it, or to add a part, takes about as long as this many terms.
  const double fixed = 32 * std::min(kernel.speed, 16.0);
  const auto time = [&](Index parts) {
    // A core with fewer groups than it can hold is hardly quicker.
    const double turns =
        std::max(double(ceil_div(tiles * parts, kernel.cores)), 0.8 * kernel.resident);
    return turns * (double(depth) / double(parts) + fixed) + (parts > 1) * (turns + 1) * fixed;
  };
  const Index most = smaller(depth / kShortestPart, 4 * kernel.cores * kernel.resident / tiles);
  Index best = 1;
  for (Index parts = 2; parts <= most; ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace

Plan make_plan(const Products& products, TileKernels device_kernels) {
  const DType lhs = products.lhs->type, rhs = products.rhs->type;
  const Product& product = *std::ranges::max_element(
      products.list, {}, [](const Product& product) { return count(product.depth); });
  const Index depth = larger(count(product.depth), 1);
  const auto fit = [&](int word_bits) {
    return std::ranges::all_of(products.list, [=](const Product& any) {
      return pack_positions(any, word_bits).has_value();
    });
  };
  const int word_bits = fit(32) ? 32 : fit(64) ? 64 : 128;
  const bool vectors = has_vectors(product, product.rows, *products.lhs, &Place::lhs) &&
                       has_vectors(product, product.columns, *products.rhs, &Place::rhs);

  Plan plan;
  const StripWork strips = strip_work(product);
  double lowest = strips.cost * double(depth);
  for (const TileKernels kernels : {general_tiles(), device_kernels}) {
    for (const TileKernel& kernel : kernels) {
      const double cost = cost_of(product, depth, kernel, vectors);
      if (kernel.takes(lhs, rhs) && kernel.word_bits >= word_bits && cost < lowest)
        lowest = cost, plan.tiles = &kernel;
    }
  }

  const Index to_fill_the_device =
      plan.tiles ? best_parts(tile_count(product, *plan.tiles), depth, *plan.tiles)
                 : smaller((Index{1} << 16) / strips.threads, depth / kShortestPart);
  plan.parts = larger(to_fill_the_device,
                      ceil_div(depth, are_integers(lhs, rhs) ? kMaxIntegerDepth : kMaxFloatDepth));
  return plan;
}

}  // namespace xdnn::gpu
