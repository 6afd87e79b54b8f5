#include "cuda/narrow/supergroups.h"

#include <cstdlib>
#include <numeric>
#include <string_view>
#include <utility>

namespace xdnn::cuda {
namespace {

Folding make_folding(const Convolution& problem, bool is_x, Shape factors, Index lead = 0) {
  Folding folding = {};
  for (int i = 0; i < kSpatialAxes; ++i) {
    const SpatialAxis& axis = problem.axes[i];
    const Index size = is_x ? axis.input : axis.output, factor = factors[i];
    const Index padding = axis.padding + (i == kSpatialAxes - 1 ? lead : 0);
    const Index shift = is_x ? padding - floor_div(padding, factor) * factor : 0;
    folding.size[i] = size, folding.folded_size[i] = ceil_div(size + shift, factor);
    folding.factor[i] = factor, folding.shift[i] = int(shift);
  }
  folding.channels = problem.groups * (is_x ? problem.channels : problem.features);
  folding.folded_channels = int(
      round_up(volume(factors) * folding.channels.value, kVectorBytes / size_of(problem.lhs.type)));
  folding.last_step = int(factors.back()), folding.images = problem.batch;
  return folding;
}

// The factors of x, and that of y along the last axis.
std::pair<Shape, Index> choose_factors(const Convolution& problem) {
  constexpr Index kMostFoldedChannels = 64;
  const Index channels = problem.groups * problem.channels;
  Shape factors;
  bool folds = channels < kFragment;
  for (int i = 0; i < kSpatialAxes; ++i) {
    factors[i] = problem.axes[i].stride;
    folds &= factors[i] == 1 || problem.axes[i].dilation == 1;
  }
  if (!folds || volume(factors) * channels > kMostFoldedChannels) return {{1, 1, 1}, 1};
  const SpatialAxis& last = problem.axes.back();
  const Index widest = larger(volume(factors) * channels, problem.groups * problem.features);
  // Each place of a folded y adds the taps in a different order, so equal windows would give
  // results that differ in their last bits.
  const bool folds_y = last.dilation == 1 && (problem.fast_math || problem.pass == Pass::kWeights);
  Index copies = folds_y ? smaller(larger(kFragment / widest, 1), last.output) : 1;
  // Zeros past the end of y would spread a NaN of x to other taps of a weight gradient.
  while (problem.pass == Pass::kWeights && last.output % copies != 0) --copies;
  factors.back() *= copies;
  return {factors, copies};
}

// Whether the folds of x should overlap along the last axis. Only an x that is read can have those.
bool overlaps(const Convolution& problem, Shape factors, Index copies) {
  const SpatialAxis& last = problem.axes.back();
  const Index channels = factors[0] * factors[1] * last.kernel * problem.groups * problem.channels;
  return problem.pass != Pass::kData && copies == 1 && last.dilation == 1 &&
         last.kernel > last.stride && channels <= kFragment;
}

// The same problem with its images as the planes of one volume, so that a tile can hold several
// small ones.
Convolution stacked_if_small(Convolution problem) {
  constexpr Index kSmall = 128;
  const auto& [depth, height, width] = problem.axes;
  if (depth.input * depth.kernel * depth.output != 1 || depth.padding != 0 ||
      height.output * width.output > kSmall)
    return problem;
  Convolution stacked = problem;
  stacked.axes[0] = {problem.batch, 1, problem.batch}, stacked.batch = 1;
  return OutputTiling::can_hold(stacked) ? stacked : problem;
}

// NVIDIA's libraries read this variable too, and also only once.
bool is_tf32_forbidden() {
  static const char* const value = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool forbidden = value && std::string_view(value) == "0";
  return forbidden;
}

}  // namespace

std::optional<Arrangement> arrange(const Convolution& original) {
  const DType type = original.lhs.type;
  if (type == DType::kF32 && (original.highest_precision || is_tf32_forbidden())) return {};
  const Convolution problem = stacked_if_small(original);
  auto [factors, copies] = choose_factors(problem);
  const SpatialAxis& last = problem.axes.back();
  const Index last_reach = last.kernel + (copies - 1) * last.stride;
  const bool overlapping = overlaps(problem, factors, copies);
  if (overlapping) factors.back() = last.kernel;
  const int lead = problem.pass != Pass::kData && last_reach % factors.back() != 0 &&
                   !make_folding(problem, true, factors).keeps_words(type) &&
                   make_folding(problem, true, factors, 1).keeps_words(type);
  Folding x = make_folding(problem, true, factors, lead);
  if (overlapping)
    x.folded_size[2] = last.output, x.shift[2] = int(last.padding), x.last_step = int(last.stride);
  const Folding y = make_folding(problem, false, {1, 1, copies});

  const Index to_fill =
      kFragment / std::gcd(std::gcd(problem.channels, problem.features), kFragment);
  const Index joined = x.has_factors() ? problem.groups : smaller(to_fill, problem.groups);
  Supergroups supergroups = {
      .count = int(ceil_div(problem.groups, joined)),
      .channels = int(round_up(volume(factors) * joined * problem.channels, kFragment)),
      .features = int(round_up(copies * joined * problem.features, kFragment)),
      .groups_each = int(joined),
      .groups = int(problem.groups),
      .place_channels = joined * problem.channels,
      .place_features = joined * problem.features,
      .group_channels = problem.channels,
      .group_features = problem.features,
      .copies = int(copies),
      .copy_step = int(last.stride),
      .lead = lead};
  Convolution folded;
  folded.pass = problem.pass, folded.batch = problem.batch;
  for (int i = 0; i < kSpatialAxes; ++i) {
    const SpatialAxis& axis = problem.axes[i];
    const bool is_last = i == kSpatialAxes - 1;
    const Index reach = is_last ? last_reach + lead : axis.kernel;
    folded.axes[i] = {x.folded_size[i].value, ceil_div(reach, factors[i]),
                      y.folded_size[i].value, ceil_div(axis.stride, factors[i]),
                      axis.dilation,          floor_div(axis.padding + is_last * lead, factors[i])};
    supergroups.factor[i] = factors[i], supergroups.kernel[i] = folded.axes[i].kernel;
    supergroups.plain_kernel[i] = int(axis.kernel);
  }
  if (overlapping) folded.axes.back().padding = 0;
  // Wider pixels would leave a tile too little room for its halo, unless that is only at its ends.
  const Index most_source_bytes = folded.axes[0].kernel * folded.axes[1].kernel == 1 ? 1024 : 512;
  const Index source_channels =
      problem.pass == Pass::kData ? supergroups.features : supergroups.channels;
  const double weights =
      double(supergroups.count) * supergroups.taps() * supergroups.channels * supergroups.features;
  // Padding each pixel to a whole vector can make an array 8 times as large, which is allowed only
  // for a small one.
  const Index copied = (x.folded_elements() + y.folded_elements()) * size_of(type);
  const Index array_bytes = problem.lhs.bytes() + problem.rhs.bytes() + problem.result.bytes();
  if (copied > larger(2 * array_bytes, Index{1} << 29)) return {};
  if (source_channels * size_of(type) > most_source_bytes || weights >= 0x1p26 ||
      larger(x.folded_elements(), y.folded_elements()) / problem.batch > INT32_MAX)
    return {};
  return Arrangement{supergroups, x, y, OutputTiling(folded)};
}

}  // namespace xdnn::cuda
