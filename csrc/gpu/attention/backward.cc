// The backward pass. Each gradient is summed by the one work-group that writes it, so none needs
// atomics: one kernel for the queries, one for the keys and values, and one for the bias. Each
// computes the scores again.
#include "gpu/attention/tile.h"

namespace xdnn::gpu::attention {
namespace {

// A row's delta is the product of its output and that one's cotangent.
struct FindDeltas {
  FloatArray output, remainder, doutput;
  Index depth;
  const float* statistics;
  float* deltas;

  template <class Team>
  XDNN_DEVICE void operator()(Team team) const {
    const Index row = team.number();
    LongSum sum;
    team.for_quads(depth, [&](Index column, int count) {
      for_terms(row * depth + column, count, [&](float y, float dy) { sum.add(y * dy); });
    });
    const float delta = team.sum(sum);
    if (team.member() == 0)
      global(deltas)[row] = global(statistics)[2 * row + 1] == 1 ? in_order(row) : delta;
  }

  template <class Add>
  XDNN_DEVICE void for_terms(Index index, int count, Add add) const {
    const Float4 y = output.load(index, count), dy = doutput.load(index, count);
    const Float4 lost = remainder ? remainder.load(index, count) : Float4{};
#pragma unroll
    for (int i = 0; i < 4; ++i) add(y[i] + lost[i], dy[i]);
  }

  // For a row in which one key has all the weight. Summed as a tile sums, the delta cancels that
  // key's dweight exactly.
  XDNN_DEVICE float in_order(Index row) const {
    float sum = 0;
#pragma unroll 1
    for (Index column = 0; column < depth; column += 4) {
      for_terms(row * depth + column, int(smaller(depth - column, 4)),
                [&](float y, float dy) { sum = multiply_add(dy, y, sum); });
    }
    return sum;
  }
};

struct Gradients : TileKernelTraits {
  Layout layout;
  FloatArray doutput;
  const float *statistics, *deltas;

  // The tile's scores, with their softmax in the place of their values.
  XDNN_DEVICE Scores weights_of(const Tile& tile) const {
    Scores s = tile.scores();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Index vector = larger(tile.row(i).vector, 0);
      const float largest = global(statistics)[2 * vector];
      const float inverse = 1 / global(statistics)[2 * vector + 1];
#pragma unroll
      for (int j = 4 * i; j < 4 * i + 4; ++j)
        s.values[j] = has(s.real, j) ? Math::exp(s.values[j] - largest) * inverse : 0;
    }
    return s;
  }

  // The gradient of the scores. That of a masked one is 0, unless `masked_too`.
  XDNN_DEVICE Block dscores_of(const Tile& tile, const Scores& weights,
                               bool masked_too = false) const {
    if (!weights.any_allowed && !masked_too) return {};
    Block d =
        tile.kept(tile.rows_times_keys(doutput, layout.value, layout.value_depth), weights.real);
    const Flags wanted = masked_too ? weights.real : weights.allowed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float delta = global(deltas)[larger(tile.row(i).vector, 0)];
#pragma unroll
      for (int j = 4 * i; j < 4 * i + 4; ++j)
        d[j] = has(wanted, j) ? weights.values[j] * (d[j] - delta) : 0;
    }
    return d;
  }
};

struct ForQueries : Gradients {
  Grid grid;
  FloatArray dquery;

  XDNN_DEVICE void operator()(Item item) const {
    const Grid::Place place = grid.locate(item);
    Tile tile(item, layout);
    tile.move_to_head(place.head);
    tile.move_to_rows(place.first_line);
    Block sums = {};
#pragma unroll 1
    for (Index key = 0; key < layout.keys; key += kTile) {
      tile.move_to_keys(key);
      sums += tile.weighted_sum<Side::kKeys>(dscores_of(tile, weights_of(tile)), layout.key,
                                             layout.depth, place.column);
    }
    tile.write<Side::kRows>(dquery, layout.depth, place.column, sums, layout.scale);
  }
};

struct ForKeys : Gradients {
  Grid grid;
  FloatArray dkey, dvalue;

  XDNN_DEVICE void operator()(Item item) const {
    const Grid::Place place = grid.locate(item);
    Tile tile(item, layout);
    tile.move_to_head(place.head);
    tile.move_to_keys(place.first_line);
    Block key_sums = {}, value_sums = {};
#pragma unroll 1
    for (Index row = 0; row < layout.rows; row += kTile) {
      tile.move_to_rows(row);
      const Scores weights = weights_of(tile);
      if (place.column < layout.value_depth) {
        value_sums += tile.weighted_sum<Side::kRows>(tile.kept(weights.values, weights.real),
                                                     doutput, layout.value_depth, place.column);
      }
      if (place.column < layout.depth) {
        key_sums += tile.weighted_sum<Side::kRows>(dscores_of(tile, weights), layout.query,
                                                   layout.depth, place.column);
      }
    }
    tile.write<Side::kKeys>(dkey, layout.depth, place.column, key_sums, layout.scale);
    tile.write<Side::kKeys>(dvalue, layout.value_depth, place.column, value_sums);
  }
};

// Here every position on the batch axes is a head, and those that share a bias are neighbours. The
// grid's heads, lines and columns are the matrices, queries and keys of the bias.
struct ForBias : Gradients {
  Grid grid;
  Index sharers, queries, keys;
  float* dbias;

  XDNN_DEVICE void operator()(Item item) const {
    const Grid::Place place = grid.locate(item);
    const Index end_row = queries == 1 ? layout.rows : place.first_line + 1;
    const Index end_key = keys == 1 ? layout.keys : place.column + 1;
    Tile tile(item, layout);
    Block sums = {};
#pragma unroll 1
    for (Index sharer = 0; sharer < sharers; ++sharer) {
      tile.move_to_head(place.head * sharers + sharer);
#pragma unroll 1
      for (Index row = place.first_line; row < end_row; row += kTile) {
        tile.move_to_rows(row);
#pragma unroll 1
        for (Index key = place.column; key < end_key; key += kTile) {
          tile.move_to_keys(key);
          sums += dscores_of(tile, weights_of(tile), layout.bias_after_mask);
        }
      }
    }
    Panel& panel = tile.share(sums);
#pragma unroll 1
    for (int i = item.thread(); i < kTile * kTile; i += kThreads) {
      const Index query = place.first_line + i / kTile, key = place.column + i % kTile;
      if (query < queries && key < keys)
        global(dbias)[(place.head * queries + query) * keys + key] = gather(panel, i);
    }
  }

  // Value i of the tile, summed along each axis on which the bias has size 1.
  XDNN_DEVICE float gather(Panel& panel, int i) const {
    const int end_line = queries == 1 ? kTile : i / kTile + 1;
    const int end_column = keys == 1 ? kTile : i % kTile + 1;
    LongSum sum;
#pragma unroll 1
    for (int line = i / kTile; line < end_line; ++line) {
#pragma unroll 1
      for (int column = i % kTile; column < end_column; ++column)
        sum.add(panel.at(line, column / 4)[column % 4]);
    }
    return sum.value();
  }
};

void sum_dbias(const Attention& problem, Gradients gradients, Stream& stream) {
  const Dimensions& shape = problem.dbias.shape;
  BatchAxes axes = batch_axes(problem, shape, false);
  Index matrices = 1, sharers = 1;
  for (const BatchMap::Axis& axis : axes) matrices *= axis.size;
  for (const BatchMap::Axis& axis : batch_axes(problem, shape, true))
    sharers *= axes.emplace_back(axis).size;
  gradients.layout = Layout(problem, axes, {}, stream);
  const Index queries = shape.end()[-2], keys = shape.back();
  const Grid grid(matrices, queries, keys);
  stream.launch(ForBias{gradients, grid, sharers, queries, keys, floats(problem.dbias)},
                grid.groups, sizeof(Memory));
}

}  // namespace

void run_backward(const Attention& problem, Stream& stream) {
  const Layout layout(problem, stream);
  const Index depth = layout.depth, value_depth = layout.value_depth, heads = layout.heads.count();
  const FloatArray doutput(problem.doutput, value_depth);
  float* deltas = stream.workspace<float>(heads * layout.rows);
  launch_teams(FindDeltas{{problem.output, value_depth},
                          {problem.remainder, value_depth},
                          doutput,
                          value_depth,
                          floats(problem.statistics),
                          deltas},
               heads * layout.rows, value_depth, stream);

  const Gradients gradients = {{}, layout, doutput, floats(problem.statistics), deltas};
  const Grid rows(heads, layout.rows, depth), keys(heads, layout.keys, larger(depth, value_depth));
  stream.launch(ForQueries{gradients, rows, {problem.result, depth}}, rows.groups, sizeof(Memory));
  stream.launch(ForKeys{gradients, keys, {problem.dkey, depth}, {problem.dvalue, value_depth}},
                keys.groups, sizeof(Memory));
  if (problem.dbias.data && problem.dbias.elements() > 0) sum_dbias(problem, gradients, stream);
}

}  // namespace xdnn::gpu::attention
