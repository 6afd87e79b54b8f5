#include "gpu/general/reach.h"

#include <bit>

namespace xdnn::gpu {
namespace {

struct Range {
  Index lowest, highest;
};

// Of one member of all the places in a product.
template <class Member>
Range range_of(const Product& product, Member member) {
  Range range = {member(product.origin), member(product.origin)};
  for (const Axes* axes : {&product.batch, &product.rows, &product.columns, &product.depth}) {
    for (const Axis& axis : *axes) {
      const Index span = member(axis.step) * larger(axis.size - 1, 0);
      (span < 0 ? range.lowest : range.highest) += span;
    }
  }
  return range;
}

bool fits_short_tables(const Product& product) {
  for (const Axes* axes : {&product.batch, &product.rows, &product.columns, &product.depth}) {
    // Work-groups also look up indices beyond the last.
    if (axes->size() > ShortAxisTable::kMostAxes || count(*axes) > 1 << 30) return false;
  }
  const auto fits = [&](auto offset) {
    return range_of(product, [=](const Place& place) { return place.*offset; }).highest <=
           UINT32_MAX;
  };
  return fits(&Place::lhs) && fits(&Place::rhs) && fits(&Place::result);
}

}  // namespace

std::optional<PackedProduct> pack_positions(const Product& product, int word_bits) {
  if (word_bits == 32 && !fits_short_tables(product)) return {};
  PackedProduct packed = {product, {}};
  Index units[kSpatialAxes] = {};
  int used_bits = 0;
  for (int i = 0; i < kSpatialAxes; ++i) {
    const Index limit = product.limits[i];
    const auto [lowest, highest] =
        range_of(product, [=](const Place& place) { return place.position[i]; });
    if (lowest >= 0 && highest < limit) continue;
    const int top = int(std::bit_width(std::uint64_t(larger(limit - lowest, larger(highest, 0)))));
    if (used_bits + top + 1 > word_bits - 1) return {};
    units[i] = Index{1} << used_bits;
    packed.bounds.limits += limit * units[i];
    packed.bounds.top_bits += units[i] << top;
    used_bits += top + 1;
  }

  const auto pack = [&](Place& place) {
    Index fields = 0;
    for (int i = 0; i < kSpatialAxes; ++i) fields += place.position[i] * units[i];
    place.position[0] = fields;
  };
  for (Axes* axes : {&packed.batch, &packed.rows, &packed.columns, &packed.depth}) {
    for (Axis& axis : *axes) pack(axis.step);
  }
  pack(packed.origin);
  packed.origin.position[0] += Index(packed.bounds.top_bits);
  const std::uint64_t within_sum = std::uint64_t{1} << (word_bits - 1);
  packed.bounds.limits += within_sum, packed.bounds.top_bits += within_sum;
  return packed;
}

ShortAxisTable::ShortAxisTable(const Axes& axes) : count(gpu::count(axes)) {
  Entry* next = entries_;
  for (const auto& [size, step] : axes) {
    *next++ = {larger(size, 1),     Word(step.lhs),    Word(step.rhs),        Word(step.lhs_zero),
               Word(step.rhs_zero), Word(step.result), Word(step.position[0])};
  }
}

}  // namespace xdnn::gpu
