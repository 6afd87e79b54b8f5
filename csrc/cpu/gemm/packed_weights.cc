#include "cpu/gemm/packed_weights.h"

#include <cstring>
#include <stdexcept>

#include "cpu/runtime/lookahead.h"

namespace xdnn::cpu {

std::optional<PackedLayout> PackedWeights::Shape::layout() const {
  if (line_depth <= 0 || line_depth > INT32_MAX || kernel.b_type == DType::kF64)
    return std::nullopt;
  return PackedLayout{std::int32_t(Panels(kernel, 0, columns).width),
                      std::int32_t(kernel.depth_pack), std::int32_t(tap_depth),
                      std::int32_t(line_depth), kernel.b_type};
}

PackedWeights::PackedWeights(const Contraction& problem, const std::optional<Shape>& shape) {
  const Array& words = problem.packed_rhs;
  if (!words.data) return;
  PackedLayout given;
  std::memcpy(&given, words.data, sizeof given);
  if (!shape || shape->layout() != given)
    throw std::invalid_argument(
        "the weights were packed for another microkernel: freeze or load the model again");
  all_ = Panels(shape->kernel, shape->lines * shape->line_depth, shape->columns);
  all_.data = words.data + PackedLayout::kHeaderBytes;
  groups_ = shape->groups;
  group_bytes_ = ceil_div(all_.columns, all_.width) * all_.panel_stride;
  if (words.bytes() != PackedLayout::kHeaderBytes + groups_ * group_bytes_)
    throw std::invalid_argument("the packed weights have the wrong size");
}

Panels PackedWeights::block(Index group, Interval k, Interval columns) const {
  Panels some = all_;
  some.data +=
      group * group_bytes_ + columns.first / all_.width * all_.panel_stride + all_.offset(k.first);
  some.depth = k.size(), some.columns = columns.size();
  return some;
}

Upcoming PackedWeights::after(Index group, Interval k, Interval columns, Index chunk_depth) const {
  const bool ends_sum = k.end >= all_.depth, ends_group = ends_sum && columns.end >= all_.columns;
  if (ends_group && ++group == groups_) return {};
  const Index first_k = ends_sum ? 0 : k.end;
  const Index first = ends_group ? 0 : ends_sum ? columns.end : columns.first;
  const Panels next = block(group, {first_k, smaller(first_k + chunk_depth, all_.depth)},
                            {first, smaller(first + columns.size(), all_.columns)});
  const Index panels = ceil_div(next.columns, next.width), bytes = next.offset(next.depth);
  if (panels > 1 && bytes < next.panel_stride)
    return {{next.data, DType::kU8, next.panel_stride, 1}, panels, bytes};
  constexpr Index kLine = 64;  // As rows, lines can be shared out evenly.
  return {{next.data, DType::kU8, kLine, 1}, panels * bytes / kLine, kLine};
}

void PackedWeights::note_first(const Panels& block) {
  const Index of_panel = block.offset(block.depth);
  note_first_weights(block.data, of_panel == block.panel_stride ? block.bytes() : of_panel);
}

}  // namespace xdnn::cpu
