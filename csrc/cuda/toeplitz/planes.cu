#include "cuda/toeplitz/planes.h"

#include <cmath>

#include "cuda/depthwise/strips.h"

namespace xdnn::cuda {

Plane Planar::make_plane(Index extra_lines, Index extra_width) const {
  const Index width = kFragment / pairs.value * kSegment + extra_width;
  // With fewer than 8 pairs, a block of a fragment spans segments, which are half the banks apart.
  const Index pitch = conflict_free_pitch(
      pairs.value >= 8 ? 2 * width : round_up(2 * width - kVectorBytes, kBankBytes));
  return {2 * pairs.value + extra_lines, width / 2, pitch};
}

int Planar::divide_memory(const Convolution& problem, Index bytes, Index room) {
  channel_bytes = int(round_up(bytes - kBankBytes / 2, kBankBytes) + kBankBytes / 2);
  const int vectors = problem.groups > kOctet && 2 * kOctet * channel_bytes <= room ? 2 : 1;
  slabs = ceil_div(problem.groups, vectors * kOctet);
  return vectors;
}

std::optional<Planar> make_planar(const Convolution& problem, int (*most_lines)(int span)) {
  if (!is_depthwise(problem) || size_of(problem.lhs.type) != 2 || !has_whole_vectors(problem))
    return {};
  if (problem.axes[0].stride * problem.axes[1].stride * problem.axes[2].stride != 1) return {};
  // Without a second axis, the images serve as lines.
  Convolution lined = problem;
  const auto is_trivial = [](const SpatialAxis& a) {
    return a.input * a.kernel * a.output == 1 && a.padding == 0;
  };
  if (is_trivial(problem.axes[0]) && is_trivial(problem.axes[1])) {
    lined.axes[1] = {problem.batch, 1, problem.batch}, lined.batch = 1;
    if (!OutputTiling::can_hold(lined)) return {};
  }
  Planar planar = {OutputTiling(lined)};
  auto& [depth, height, width] = planar.tiling.axes;
  planar.piece_taps = int(even_piece(width.taps, kSegment));
  planar.span = planar.piece_taps <= 9 ? 2 : planar.piece_taps <= 17 ? 3 : 5;
  planar.piece_lines = int(even_piece(height.taps, most_lines(planar.span)));
  planar.tap_pieces = ceil_div(width.taps, planar.piece_taps);
  planar.line_pieces = ceil_div(height.taps, planar.piece_lines);
  planar.pieces = depth.taps * planar.line_pieces.value * planar.tap_pieces.value;

  double least = INFINITY;
  Planar trial = planar;
  depth.tile = 1, depth.tiles = depth.outputs;
  for (Index pairs = kFragment; pairs >= 1; pairs /= 2) {
    const Index length = kFragment / pairs * kSegment;
    trial.pairs = pairs;
    const Plane source = trial.make_plane(planar.piece_lines - 1, (planar.span - 1) * kOctet);
    const Index down = ceil_div(height.outputs, 2 * pairs),
                across = ceil_div(width.outputs, length);
    // Fewer than 4 pairs cannot avoid bank conflicts.
    const double cost = double(down * across) * (source.bytes() + 4096) * (pairs < 4 ? 1.25 : 1);
    if (cost >= least || source.bytes() > 7 << 10) continue;
    least = cost, planar.pairs = pairs, planar.source = source;
    height.tiles = down, height.tile = int(ceil_div(height.outputs, down));
    width.tiles = across, width.tile = int(ceil_div(width.outputs, across));
  }
  // A piece takes about the same time however few taps it has and however empty the tile is. In
  // that time, the f32 kernel computes this many products.
  constexpr double kLeastProducts = 22'000;
  const double products = double(height.tile) * width.tile * planar.piece_lines * planar.piece_taps;
  if (least == INFINITY || products < kLeastProducts) return {};
  return planar;
}

}  // namespace xdnn::cuda
