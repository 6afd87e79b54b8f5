#include "calls/problems.h"

#include <algorithm>
#include <bit>

#include "calls/attention.h"
#include "calls/chains.h"
#include "calls/channel_norms.h"
#include "calls/weight_products.h"

namespace checks {
namespace {

// What a shape of the result and one for each factor leave open.
struct Draft {
  Request request;
  List zero_shapes[2];  // The most that each factor's zero points may vary along.
  Index zero_run[2];    // How many neighbours share a zero point.
  Index terms;
};

// Small sizes, and those around a multiple of a vector or a tile, are the likeliest.
Index size_up_to(Random& random, Index limit) {
  if (random.one_in(150)) return 0;
  const Index size = random.between(1, random.one_in(2) ? limit : std::min<Index>(limit, 9));
  const Index step = random.of({4, 16, 32, 64});
  return size > step && !random.one_in(3) ? size / step * step + random.of({-1, 0, 0, 1}) : size;
}

void shuffle(Random& random, List& list) {
  for (Index i = Index(list.size()) - 1; i > 0; --i) std::swap(list[i], list[random.between(0, i)]);
}

struct Channels {
  Index groups, channels, features;
};

Channels random_channels(Random& random) {
  const auto up_to = [&](Index limit) { return size_up_to(random, limit); };
  const Index narrow = random.of({2, 4, 8, 16});
  switch (random.between(0, 6)) {
    case 0:
      return {1 + up_to(300), 1, random.of({1, 1, 1, 2, 3})};
    case 1:
      return {1 + up_to(40), narrow, narrow};
    case 2:
      return {1 + up_to(5), up_to(40), up_to(40)};
    case 3:
      return {1, up_to(1200), up_to(100)};
    default:
      return {1, up_to(150), up_to(150)};
  }
}

Draft random_convolution(Random& random) {
  const bool winograd = random.one_in(4);
  auto [groups, channels, features] = random_channels(random);
  if (winograd) {
    groups = random.of({1, 1, 1, 2});
    channels = random.between(16, 80), features = random.between(16, 80);
  }
  const bool sliding = !winograd && random.one_in(6);
  if (sliding) groups = 2 + size_up_to(random, 200), channels = features = 1;
  List x, w, y, stride, dilation, padding;
  const Index outer = random.of({0, 0, 0, 1, 2}), axes = random.of({0, 1, 1, 2, 2, 2, 3});
  for (Index i = 0; i < outer; ++i) x.push_back(size_up_to(random, 3));
  w = x;
  x.push_back(size_up_to(random, axes == 0 ? 200 : 4));
  y = x;
  Index taps = 1, pixels = x.back();
  for (Index i = 0; i < axes; ++i) {
    const Index input = size_up_to(random, axes == 1 ? 3000 : axes == 2 ? 60 : 14);
    const Index kernel = winograd && !random.one_in(6) ? 3 : random.of({1, 1, 2, 3, 3, 4, 5, 7});
    stride.push_back(winograd ? 1 : sliding ? random.of({1, 2}) : random.of({1, 1, 1, 2, 2, 3, 5}));
    dilation.push_back(sliding ? 1 : random.of({1, 1, 1, 1, 2, 3}));
    const Index extent = dilation[i] * (kernel - 1) + 1;
    const auto pad = [&] { return random.of({Index{0}, extent / 2, random.between(-2, extent)}); };
    padding.push_back(pad());
    const Index reach = input + padding[i] + (random.one_in(2) ? padding[i] : pad()) - extent;
    x.push_back(input), w.push_back(kernel), y.push_back(std::max<Index>(reach, 0) / stride[i] + 1);
    taps *= kernel, pixels *= y.back();
  }
  x.push_back(groups * channels), y.push_back(groups * features);
  w.insert(w.end(), {channels, groups * features});

  const Index pass = random.of({0, 0, 1, 2});
  const Index terms[] = {taps * channels, taps * features, pixels};
  Draft draft = {
      {std::string("convolution") + (pass == 0   ? ""
                                     : pass == 1 ? "_backward_data"
                                                 : "_backward_weights"),
       {{kF32, pass == 1 ? y : x}, {kF32, pass == 2 ? y : w}},
       {{kF32, pass == 0   ? y
               : pass == 1 ? x
                           : w}},
       {{"stride", stride}, {"dilation", dilation}, {"padding", padding}, {"groups", groups}}},
      {},
      {pass == 1 ? features : channels, pass == 1 ? features : 1},
      terms[pass]};
  for (int i = 0; i < 2; ++i) {
    List& shape = draft.request.operands[i].shape;
    for (Index axis = 0; axis < outer; ++axis) shape[axis] = random.one_in(3) ? 1 : shape[axis];
    List& zero = draft.zero_shapes[i] = shape;
    std::fill_n(zero.begin() + outer + (i == 0), axes + (i == 1 && pass == 0), 1);
  }
  return draft;
}

Draft random_matmul(Random& random) {
  List sizes, lhs, rhs, result, summed;
  const auto add_axes = [&](Index count, Index limit, List& first, List& second, List* third) {
    for (; count > 0; --count, limit = 5) {
      for (List* labels : {&first, &second, third}) {
        if (labels) labels->push_back(Index(sizes.size()));
      }
      sizes.push_back(size_up_to(random, limit));
    }
  };
  const auto usually_one = [&] { return random.of({0, 1, 1, 1, 1, 1, 2}); };
  if (random.one_in(16)) {
    // A product with a scalar, as some exported programs have.
    add_axes(random.between(0, 4), 60, lhs, result, nullptr);
    add_axes(1, 600, lhs, result, nullptr);
  } else {
    add_axes(random.of({0, 0, 0, 1, 2}), 4, lhs, rhs, &result);
    add_axes(usually_one(), random.of({20, 200, 1200}), lhs, result, nullptr);
    add_axes(usually_one(), random.of({100, 600, 9000}), lhs, rhs, &summed);
    add_axes(usually_one(), random.of({40, 200, 2500}), rhs, result, nullptr);
  }
  for (List* labels : {&lhs, &rhs, &result}) {
    if (!rhs.empty() && random.one_in(3)) shuffle(random, *labels);
  }
  const auto shape = [&](const List& labels, bool with_summed = true) {
    List listed;
    for (const Index label : labels)
      listed.push_back(with_summed || !std::ranges::count(summed, label) ? sizes[label] : 1);
    return listed;
  };
  return {{"matmul",
           {{kF32, shape(lhs)}, {kF32, shape(rhs)}},
           {{kF32, shape(result)}},
           {{"lhs_labels", lhs}, {"rhs_labels", rhs}, {"result_labels", result}}},
          {shape(lhs, false), shape(rhs, false)},
          {1, 1},
          Tensor{kF32, shape(summed)}.elements()};
}

constexpr Index kBitsOfOne = std::bit_cast<std::int32_t>(1.f);

void add_factors(Random& random, Draft& draft, bool floats_only) {
  Request& request = draft.request;
  Tensor &lhs = request.operands[0], &rhs = request.operands[1];
  const Index kind = random.between(0, floats_only ? 5 : 9);
  lhs.type = rhs.type = kind < 2 ? kF32 : kind == 2 ? kBF16 : float_type(random);
  if (kind == 5) rhs.type = float_type(random);
  if (kind == 6) (random.one_in(4) ? lhs : rhs).type = byte_type(random);
  if (kind > 6) lhs.type = byte_type(random), rhs.type = random.of({kI8, kI8, kU8});
  lhs.fill(random), rhs.fill(random);
  if (kind > 6 && rhs.type == kI8 && random.one_in(2)) {
    request.attributes["seven_bit_weights"] = true;
    for (unsigned char& value : rhs.bytes) value = std::clamp<int>(std::int8_t(value), -64, 64);
  }
  if (rhs.rank() == 0 && rhs.type == kF32 && random.one_in(2)) rhs.set_int32(0, kBitsOfOne);
  if (is_float(lhs.type) && lhs.elements() > 0 && random.one_in(8))
    lhs.set_nan(random.between(0, lhs.elements() - 1));

  const bool zero_points = kind >= 6 && !random.one_in(3);
  request.attributes["zero_points"] = zero_points;
  for (int i = 0; zero_points && i < 2; ++i) {
    Tensor zero = {kI32, broadcastable(random, draft.zero_shapes[i])};
    zero.fill(random);
    // Symmetric weights, the type's own range, and two sizes beyond it all take other kernels.
    const Index reach =
        random.one_in(i == 1 ? 2 : 4) ? 0 : random.of({127, 127, 127, 3000, INT32_MAX});
    const Index low = request.operands[i].type == kU8 ? 0 : -reach;
    const Index run = zero.rank() > 0 && zero.shape.back() > 1 ? draft.zero_run[i] : 1;
    for (Index n = 0, value = 0; n < zero.elements(); ++n)
      zero.set_int32(n, value = n % run ? value : random.between(low, reach));
    request.operands.push_back(zero);
  }
}

Request random_elementwise(Random& random, Index work) {
  Tensor x = {random.of({kF32, kBF16, kF16}), {}};
  do {
    x.shape.resize(random.between(0, 4));
    for (Index& size : x.shape) size = size_up_to(random, random.of({5, 60, 600}));
  } while (32 * x.elements() > work);
  x.fill(random);
  if (x.elements() > 0 && random.one_in(8)) x.set_nan(random.between(0, x.elements() - 1));
  Request request = {"elementwise", {x}, {{kF32, x.shape}}};
  add_steps_and_results(random, request, x.type);
  return request;
}

Request random_concatenation(Random& random, Index work) {
  Tensor joined = {random.of({kF32, kBF16, kF16}), {}};
  do {
    joined.shape.resize(random.between(1, 4));
    for (Index& size : joined.shape) size = size_up_to(random, random.of({5, 60, 3000}));
  } while (8 * joined.elements() > work);
  const Index axis = random.between(0, joined.rank() - 1);
  const auto pieces = [&] {
    std::vector<Tensor> all(random.between(1, 4), joined);
    for (std::size_t i = 1; i < all.size(); ++i)
      all[0].shape[axis] -= all[i].shape[axis] = random.between(0, all[0].shape[axis]);
    return all;
  };
  Request request = {"concatenate",
                     pieces(),
                     pieces(),
                     {{"axis", axis}, {"steps", std::string()}, {"index_strides", List()}}};
  for (Tensor& operand : request.operands) operand.fill(random);
  return request;
}

Request random_max_pool(Random& random, Index work) {
  Tensor x = {random.of({kF32, kBF16, kU8}), {}};
  do {
    x.shape.resize(random.between(3, 5));
    for (Index& size : x.shape) size = random.between(1, random.of({3, 20, 200}));
  } while (8 * x.elements() > work);
  List window, stride, padding, y = x.shape;
  for (const Index axis : {x.rank() - 3, x.rank() - 2}) {
    window.push_back(random.between(1, 4));
    stride.push_back(random.between(1, 3));
    padding.push_back(random.between(0, window.back() - 1));
    y[axis] = random.between(1, (x.shape[axis] - 1 + padding.back()) / stride.back() + 1);
  }
  x.fill(random);
  if (x.type != kU8 && random.one_in(4)) x.set_nan(random.between(0, x.elements() - 1));
  return {"max_pool",
          {x},
          {{x.type, y}},
          {{"window", window},
           {"stride", stride},
           {"padding", padding},
           {"steps", std::string()},
           {"index_strides", List()}}};
}

Request random_column_sums(Random& random, Index work) {
  Tensor x = {random.of({kF32, kBF16, kF16}), {}};
  do {
    x.shape.resize(random.between(1, 4));
    for (Index& size : x.shape) size = size_up_to(random, random.of({5, 60, 3000}));
  } while (8 * x.elements() > work);
  const Index first = random.between(0, x.rank() - 1), axes = random.between(1, x.rank() - first);
  List kept = x.shape;
  kept.erase(kept.begin() + first, kept.begin() + first + axes);
  const bool product = random.one_in(2);
  Request request = {"column_sums",
                     std::vector(1 + product, x),
                     {{random.of({x.type, kF32}), kept}},
                     {{"first_axis", first},
                      {"axes", axes},
                      {"product", product},
                      {"divisor", random.of({Index{1}, Index{49}})},
                      {"steps", std::string()},
                      {"index_strides", List()}}};
  for (Tensor& operand : request.operands) operand.fill(random);
  if (x.elements() > 0 && random.one_in(8))
    request.operands[0].set_nan(random.between(0, x.elements() - 1));
  return request;
}

// The shape of x. Its rows are short, usual or longer than a task takes.
List random_norm_shape(Random& random, Index axes, Index work) {
  List shape;
  do {
    shape.resize(random.between(0, 4));
    for (Index& size : shape) size = size_up_to(random, random.of({4, 70, 3000}));
    for (Index i = 1; i < axes; ++i) shape.push_back(size_up_to(random, 6));
    shape.push_back(random.one_in(8) ? random.between(4000, 50'000)
                                     : size_up_to(random, random.of({40, 200, 5000})));
  } while (is_too_large(shape, work));
  return shape;
}

Request random_norm(Random& random, Index work) {
  const Index axes = random.of({1, 1, 1, 2, 3});
  const List shape = random_norm_shape(random, axes, work);
  List scale_shape = broadcastable(random, shape);
  std::copy(shape.end() - axes, shape.end(), scale_shape.end() - axes);
  const Type type = random.of({kF32, kBF16, kF16});
  const auto any_type = [&] { return random.of({type, type, kF32, kBF16, kF16}); };
  const float epsilon = random.of({1e-5f, 0.3f, 0.f});
  Request request = {random.of({"layer_norm", "layer_norm", "rms_norm"}),
                     {{type, shape}, {any_type(), scale_shape}},
                     {{type, shape}},
                     {{"axes", axes},
                      {"epsilon", epsilon},
                      {"epsilon_outside", epsilon == 0 || random.one_in(4) ? 0.01f : 0.f}}};
  auto &operands = request.operands, &results = request.results;
  const bool backward = random.one_in(2), residual = !backward && random.one_in(2);
  const bool keep_sum = residual && random.one_in(2);
  if (backward) {
    request.target += "_backward";
    results.resize(3, {kF32, scale_shape});
  } else {
    request.attributes["residual"] = residual, request.attributes["keep_sum"] = keep_sum;
    if (residual) operands.insert(operands.begin(), {type, shape});
    if (keep_sum) results.push_back({type, shape});
  }
  operands.push_back({any_type(), backward ? shape : scale_shape});
  // Positive values have a mean that is large beside their spread.
  for (Tensor& operand : operands) operand.fill(random, random.one_in(4));
  if (operands[0].elements() > 0 && random.one_in(8))
    operands[0].set_nan(random.between(0, operands[0].elements() - 1));
  if (random.one_in(2)) {
    add_steps_and_results(random, request, type);
    return request;
  }
  // The kernels apply these steps themselves.
  const std::string step =
      backward ? random.of({"", "add"}) : random.of({"", "", "relu", "silu", "gelu", "gelu_erf"});
  request.attributes["steps"] = step, request.attributes["index_strides"] = List();
  results[0].type = any_type();
  if (step == "add") operands.emplace_back(Tensor{results[0].type, shape}).fill(random);
  return request;
}

// How many of a factor's first axes are summed, or 0 if a later one is too.
Index leading_summed_axes(const Request& request, Index side) {
  if (request.is_convolution()) {
    const Index axes = Index(request.get<List>("stride").size()) + 1;
    const bool fits = request.target.ends_with("weights") && request.results[0].rank() == axes + 1;
    return fits ? axes : 0;
  }
  const List& labels = request.get<List>(side ? "rhs_labels" : "lhs_labels");
  const auto is_summed = [&](Index label) {
    return !std::ranges::count(request.get<List>("result_labels"), label);
  };
  return std::ranges::is_partitioned(labels, is_summed) ? std::ranges::count_if(labels, is_summed)
                                                        : 0;
}

void add_cpu_attributes(Random& random, Request& request) {
  const auto rounds = [&](int side) {
    return request.operands[side].type == kF32 || request.operands[side].type == kBF16;
  };
  if (rounds(0) && rounds(1) && random.one_in(4)) request.attributes["rounds_factors"] = true;
  const Index side = random.of({0, 1, 1}), summed = leading_summed_axes(request, side);
  const Tensor& dy = request.operands[side];
  if (summed == 0 || !is_float(dy.type) || dy.type == kF64 ||
      request.operands[0].elements() * request.operands[1].elements() == 0 ||
      request.results[0].elements() == 0 || random.one_in(2))
    return;
  request.attributes["bias_gradient_of"] = side;
  request.results.insert(request.results.begin() + 1,
                         {kF32, List(dy.shape.begin() + summed, dy.shape.end())});
}

Request random_contraction(Random& random, Index work) {
  const bool matmul = random.one_in(3);
  // The cheap draws would crowd out those that use several threads.
  const Index least = random.one_in(2) ? work / 8 : 0;
  const auto cost = [](const Draft& draft) {
    const Request& request = draft.request;
    return request.results[0].elements() * (draft.terms + 32) +
           8 * (request.operands[0].elements() + request.operands[1].elements());
  };
  Draft draft;
  do {
    draft = matmul ? random_matmul(random) : random_convolution(random);
  } while (cost(draft) < least || cost(draft) > work);

  Request& request = draft.request;
  const bool gradient = request.target.ends_with("weights");
  request.attributes["highest_precision"] = random.one_in(6);
  if (!matmul && !random.one_in(3)) request.attributes["fast_math"] = !random.one_in(6);
  add_factors(random, draft, gradient);
  const Type lhs = request.operands[0].type;
  if (is_byte(lhs) && request.results[0].rank() > 0 && random.one_in(4)) {
    add_requantization(random, request);
  } else {
    add_steps_and_results(random, request, is_byte(lhs) ? kI32 : lhs);
  }
  add_cpu_attributes(random, request);
  return request;
}

}  // namespace

Request random_problem(Random& random, Index work) {
  if (random.one_in(20)) return random_concatenation(random, work);
  if (random.one_in(30)) return random_max_pool(random, work);
  if (random.one_in(10)) return random_weight_product(random, work);
  if (random.one_in(8)) return random_attention(random, work);
  if (random.one_in(20)) return random_column_sums(random, work);
  if (random.one_in(8))
    return (random.one_in(4) ? random_softmax : random_channel_norm)(random, work);
  if (random.one_in(6)) return random_norm(random, work);
  return (random.one_in(12) ? random_elementwise : random_contraction)(random, work);
}

}  // namespace checks
