#include "calls/frozen.h"

#include <algorithm>
#include <cstring>

#include "calls/chains.h"

namespace checks {
namespace {

Index type_number(Type type) {
  const Type types[] = {kF32, kF64, kBF16, kF16, kI8, kU8};
  return std::ranges::find(types, type) - types;
}

// Takes `x` to so many `features`. Strides and padding keep its size within a factor of two.
Request random_layer(Random& random, const Tensor& x, Index features, bool depthwise, bool cheap) {
  List w, y = {x.shape[0]}, stride, dilation, padding;
  for (Index axis = 1; axis + 1 < x.rank(); ++axis) {
    w.push_back(cheap && (!depthwise || axis > 2) ? 1 : random.of({1, 2, 3, 3}));
    stride.push_back(axis == 1 && random.one_in(4) ? 2 : 1);
    dilation.push_back(random.of({1, 1, 1, 2}));
    const Index reach = (w.back() - 1) * dilation.back();
    padding.push_back(random.between(0, reach));
    y.push_back((x.shape[axis] - 1) / stride.back() + 1);
  }
  y.push_back(features);
  w.insert(w.end(), {depthwise ? 1 : x.shape.back(), features});
  const bool bytes = x.type == kU8;
  Request layer = {"convolution",
                   {x, {bytes ? kI8 : x.type, w}},
                   {{x.type, y}},
                   {{"stride", stride},
                    {"dilation", dilation},
                    {"padding", padding},
                    {"groups", depthwise ? features : 1},
                    {"highest_precision", false},
                    {"zero_points", bytes},
                    {"index_strides", List()}}};
  layer.operands[1].fill(random);
  const auto add = [&](Type type, const List& shape) -> Tensor& {
    layer.operands.push_back({type, shape});
    layer.operands.back().fill(random);
    return layer.operands.back();
  };
  if (bytes && random.one_in(2)) {
    layer.attributes["seven_bit_weights"] = true;
    const int largest = random.of({32, 64});
    for (unsigned char& value : layer.operands[1].bytes)
      value = std::clamp<int>(std::int8_t(value), -largest, largest);
  }
  if (bytes) {
    add(kI32, List(y.size(), 1)).set_int32(0, random.of({0, 0, 77}));
    add(kI32, List(y.size(), 1)).set_int32(0, 0);
    add_requantization(random, layer);
    return layer;
  }
  layer.attributes["steps"] = std::string(
      random.of({"add,add", "add,add,relu6", "mul,add,silu", "add,sigmoid,mul", "add,tanh,add"}));
  for (int i = 0; i < 2; ++i) add(random.of({kF32, x.type}), broadcastable(random, y));
  return layer;
}

}  // namespace

std::vector<Request> random_layers(Random& random, bool large) {
  const Index wide = large ? random.between(60, 100) : random.between(1, 70);
  const Index axes = random.of({1, 2, 2, 2, 3}), images = random.of({1, 1, 2, 3});
  Tensor x = {random.of({kF32, kF32, kBF16, kU8}), {images, random.between(1, 9)}};
  for (Index axis = 1; axis < axes; ++axis) x.shape.push_back(random.between(1, 12));
  if (large) x.shape[1] *= (1 << 21) / (x.elements() * x.element_bytes() * wide) + 1;
  x.shape.push_back(random.between(1, 6));
  x.fill(random);
  std::vector<Request> layers = {random_layer(random, x, wide, false, large)};
  for (Index more = random.between(1, 3); more > 0; --more) {
    const Tensor& last = layers.back().results[0];
    const bool depthwise = more > 1 && last.type != kU8;
    const Index features = depthwise ? last.shape.back() : random.between(1, large ? 8 : 40);
    layers.push_back(random_layer(random, last, features, depthwise, large));
  }
  return layers;
}

Request random_wide_layer(Random& random, Index work) {
  const Index features = random.between(1, 300), channels = random.between(1, random.of({70, 700}));
  Tensor x = {random.of({kF32, kF32, kBF16, kU8}),
              {random.of({1, 1, 2}), 1, random.between(1, 15), channels}};
  const bool pointwise = random.one_in(2);
  x.shape[1] = std::min<Index>(work / (x.elements() * features * (pointwise ? 1 : 5)), 200) + 1;
  x.fill(random);
  return random_layer(random, x, features, false, pointwise);
}

Request packed(Request layer, const xdnn::PackedLayout& layout) {
  Tensor& w = layer.operands[1];
  const Index columns = w.shape.back(), channels = w.shape.end()[-2], taps = w.shape.end()[-3];
  const Index lines = w.elements() / (taps * channels * columns), size = size_of(layout.type);
  const Index depth = lines * layout.line_depth, panels = xdnn::ceil_div(columns, layout.width);
  const Index bytes = layout.kHeaderBytes + panels * depth * layout.width * size;
  Tensor words = {kU32, {bytes / 4}, std::vector<unsigned char>(bytes)};
  std::memcpy(words.bytes.data(), &layout, sizeof layout);
  const std::vector<double> values = w.values();
  words.set_int32(layout.kSmallQuadsWord,
                  layout.type == xdnn::DType::kI8 &&
                      std::ranges::all_of(values, [](double x) { return std::abs(x) <= 32; }));
  for (Index i = 0; i < w.elements(); ++i) {
    const Index column = i % columns, term = i / columns, tap = term / channels;
    const Index k =
        tap / taps * layout.line_depth + tap % taps * layout.tap_depth + term % channels;
    const Index row = (column / layout.width * depth + k) / layout.depth_pack;
    const Index at =
        (row * layout.width + column % layout.width) * layout.depth_pack + k % layout.depth_pack;
    // A bf16 is the high half of an f32, and a narrow integer the low part of a wide one.
    const float real = float(values[i]);
    const std::int32_t whole = std::int32_t(values[i]);
    const auto* from = is_float(layout.type) ? reinterpret_cast<const char*>(&real) + 4 - size
                                             : reinterpret_cast<const char*>(&whole);
    std::memcpy(&words.bytes[layout.kHeaderBytes + at * size], from, size);
  }
  layer.attributes["packed_shape"] = w.shape;
  layer.attributes["packed_type"] = type_number(w.type);
  w = words;
  if (layer.get<bool>("zero_points")) layer.operands.erase(layer.operands.begin() + 3);
  return layer;
}

Request chained(const std::vector<Request>& layers) {
  Request chain = {"convolution_chain", {layers[0].operands[0]}, layers.back().results};
  List counts;
  for (const Request& layer : layers) {
    const std::string prefix = std::to_string(counts.size()) + '.';
    const Tensor& result = layer.results[0];
    for (const auto& [name, value] : layer.attributes) chain.attributes[prefix + name] = value;
    chain.attributes[prefix + "result_shape"] = List(result.shape.begin() + 1, result.shape.end());
    chain.attributes[prefix + "result_type"] = type_number(result.type);
    chain.operands.insert(chain.operands.end(), layer.operands.begin() + 1, layer.operands.end());
    counts.push_back(std::ssize(layer.operands) - 1);
  }
  chain.attributes["operand_counts"] = counts;
  return chain;
}

}  // namespace checks
