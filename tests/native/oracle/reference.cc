#include "oracle/reference.h"

#include <algorithm>
#include <cstdio>

#include "oracle/attention.h"
#include "oracle/channel_norms.h"
#include "oracle/norms.h"
#include "oracle/weight_products.h"

namespace checks {
namespace {

using Values = std::vector<double>;

// A factor less its zero points, repeated along the result's first `outer` axes.
Values factor(const Request& request, int which, Index outer) {
  const Tensor& tensor = request.operands[which];
  List shape = tensor.shape;
  std::copy_n(request.results[0].shape.begin(), outer, shape.begin());
  Values values = tensor.broadcast(shape);
  if (request.attributes.contains("rounds_factors")) {
    for (double& value : values) {
      int exponent;
      const double fraction = std::frexp(value, &exponent);
      value = std::ldexp(std::nearbyint(256 * fraction) / 256, exponent);
    }
  }
  if (request.get<bool>("zero_points") && is_byte(tensor.type)) {
    const Values zeros = request.operands[2 + which].broadcast(shape);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] -= zeros[i];
  }
  return values;
}

struct Sums {
  Values values;
  Index terms;  // At most, in one sum.
};

Sums convolution_sums(const Request& request) {
  const List &stride = request.get<List>("stride"), &dilation = request.get<List>("dilation"),
             &padding = request.get<List>("padding");
  const Tensor &lhs = request.operands[0], &rhs = request.operands[1], &result = request.results[0];
  const Index axes = Index(stride.size()), outer = result.rank() - axes - 2;
  const bool data = request.target.ends_with("data"), weights = request.target.ends_with("weights");
  const Tensor &x = data ? result : lhs, &w = weights ? result : rhs,
               &y = data      ? lhs
                    : weights ? rhs
                              : result;
  Values a = factor(request, 0, outer), b = factor(request, 1, outer), sums(result.elements());
  if (a.empty() || b.empty()) return {sums, 0};
  double *xs = (data ? sums : a).data(), *ws = (weights ? sums : b).data(),
         *ys = (data      ? a
                : weights ? b
                          : sums)
                   .data();

  const Index groups = request.get<Index>("groups"), batch = x.shape[outer];
  const Index channels = x.shape.back() / groups, features = y.shape.back() / groups;
  const Index images = result.elements() / result.elements(outer) * batch;
  const Index outputs = y.elements(outer + 1) / y.shape.back();
  const Index taps = w.elements(outer) / w.elements(outer + axes);
  const Index image_size = x.elements(outer + 1);
  // Where in an image of x an output meets a tap; negative in the padding.
  const auto input_offset = [&](Index output, Index tap) -> Index {
    Index offset = 0;
    for (Index i = axes - 1; i >= 0; --i) {
      const Index positions = y.shape[outer + 1 + i], kernel = w.shape[outer + i];
      const Index input = output % positions * stride[i] + tap % kernel * dilation[i] - padding[i];
      if (input < 0 || input >= x.shape[outer + 1 + i]) return -1;
      offset += input * x.elements(outer + 2 + i);
      output /= positions, tap /= kernel;
    }
    return offset;
  };
  for (Index pixel = 0; pixel < images * outputs; ++pixel) {
    for (Index tap = 0; tap < taps; ++tap) {
      const Index image = pixel / outputs, offset = input_offset(pixel % outputs, tap);
      for (Index c = 0; offset >= 0 && c < groups * channels; ++c) {
        const Index first = c / channels * features;
        double& value = xs[image * image_size + offset + c];
        double* row =
            ws + ((image / batch * taps + tap) * channels + c % channels) * groups * features;
        double* out = ys + pixel * groups * features;
        for (Index f = first; f < first + features; ++f) {
          if (data) {
            value += out[f] * row[f];
          } else if (weights) {
            row[f] += value * out[f];
          } else {
            out[f] += value * row[f];
          }
        }
      }
    }
  }
  return {sums, weights ? batch * outputs : taps * (data ? features : channels)};
}

struct Offsets {
  Index lhs, rhs;
};

// Where each index of `labels`, in row-major order, lies in the two factors.
std::vector<Offsets> label_offsets(const Request& request, const List& labels) {
  std::vector<Offsets> all = {{0, 0}};
  for (const Index label : labels) {
    Index size = 1;
    const auto stride = [&](const Tensor& tensor, const List& tensor_labels) -> Index {
      const Index axis = std::ranges::find(tensor_labels, label) - tensor_labels.begin();
      if (axis == tensor.rank()) return 0;
      size = tensor.shape[axis];
      return tensor.elements(axis + 1);
    };
    const Offsets step = {stride(request.operands[0], request.get<List>("lhs_labels")),
                          stride(request.operands[1], request.get<List>("rhs_labels"))};
    std::vector<Offsets> longer;
    for (const Offsets& first : all) {
      for (Index i = 0; i < size; ++i)
        longer.push_back({first.lhs + i * step.lhs, first.rhs + i * step.rhs});
    }
    all = std::move(longer);
  }
  return all;
}

Sums matmul_sums(const Request& request) {
  const List& kept = request.get<List>("result_labels");
  List summed = request.get<List>("lhs_labels");
  std::erase_if(summed, [&](Index label) { return std::ranges::count(kept, label) > 0; });
  const Values a = factor(request, 0, 0), b = factor(request, 1, 0);
  const std::vector<Offsets> terms = label_offsets(request, summed);
  Values sums;
  for (const Offsets& first : label_offsets(request, kept)) {
    double sum = 0;
    for (const Offsets& term : terms) sum += a[first.lhs + term.lhs] * b[first.rhs + term.rhs];
    sums.push_back(sum);
  }
  return {sums, Index(terms.size())};
}

// NaN does not count.
double largest(const Values& values) {
  double size = 0;
  for (const double value : values) size = std::max(size, std::abs(value));
  return size;
}

bool agrees(Type type, double actual, Estimate expected) {
  const auto [value, error] = expected;
  if (expected.is_open() || actual == value) return true;
  if (std::isnan(value)) return is_float(type) ? std::isnan(actual) : actual == 0;
  if (!is_float(type)) {
    const double low = type == kU8 ? 0 : type == kI8 ? -128 : -0x1p31;
    const double high = type == kI32 ? 0x1p31 - 1 : low + 255;
    return std::abs(actual - std::clamp(value, low, high)) <= error + 0.5;
  }
  if (type == kF16 && std::isinf(actual)) return (actual > 0 ? value : -value) + error >= 65520;
  const double rounding = type == kF64   ? 0x1p-53
                          : type == kF32 ? 0x1p-24
                          : type == kF16 ? 0x1p-11
                                         : 0x1p-8;
  const double underflow = type == kF16 ? 0x1p-25 : 0x1p-126;
  return std::abs(actual - value) <= error + (std::abs(value) + error) * rounding + underflow;
}

// The values before the steps, and how much each step may err.
struct BeforeSteps {
  std::vector<Estimate> values;
  double relative;
};

BeforeSteps elementwise_input(const Request& request) {
  BeforeSteps input = {{}, 1e-5};
  for (const double value : request.operands[0].values()) input.values.push_back({value, 0});
  return input;
}

Expected concatenation(const Request& request) {
  const Index axis = request.get<Index>("axis");
  Index rows = 1;
  for (Index i = 0; i < axis; ++i) rows *= request.results[0].shape[i];
  std::vector<Values> operands;
  for (const Tensor& operand : request.operands) operands.push_back(operand.values());
  Expected expected(request.results.size());
  for (Index row = 0; row < rows; ++row) {
    Values joined;
    for (const Values& values : operands) {
      const Index length = std::ssize(values) / rows;
      joined.insert(joined.end(), values.begin() + row * length,
                    values.begin() + (row + 1) * length);
    }
    auto next = joined.begin();
    for (std::size_t i = 0; i < expected.size(); ++i) {
      for (Index n = 0; n < request.results[i].elements(axis); ++n)
        expected[i].push_back({*next++, 0});
    }
  }
  return expected;
}

// Each value of x enters the windows that hold it.
std::vector<Estimate> max_pool(const Request& request) {
  const Tensor &x = request.operands[0], &y = request.results[0];
  const Index first = x.rank() - 3, channels = x.shape.back();
  const auto windows_at = [&](int i, Index position) {
    List found;
    for (Index output = 0; output < y.shape[first + i]; ++output) {
      const Index tap =
          position + request.get<List>("padding")[i] - output * request.get<List>("stride")[i];
      if (tap >= 0 && tap < request.get<List>("window")[i]) found.push_back(output);
    }
    return found;
  };
  const Values values = x.values();
  std::vector<Estimate> best(y.elements(), {-INFINITY, 0});
  for (Index at = 0; at < x.elements(); at += channels) {
    for (const Index row : windows_at(0, at % x.elements(first) / x.elements(first + 1))) {
      for (const Index pixel : windows_at(1, at % x.elements(first + 1) / channels)) {
        const Index to = at / x.elements(first) * y.elements(first) + row * y.elements(first + 1) +
                         pixel * channels;
        for (Index c = 0; c < channels; ++c) {
          const double value = values[at + c];
          if (std::isnan(value) || value > best[to + c].value) best[to + c].value = value;
        }
      }
    }
  }
  return best;
}

std::vector<Estimate> column_sums(const Request& request) {
  const Tensor& x = request.operands[0];
  const Index first = request.get<Index>("first_axis");
  const Index matrix = x.elements(first), columns = x.elements(first + request.get<Index>("axes"));
  const Values left = x.values(), right = request.operands.back().values();
  std::vector<Estimate> sums(request.results[0].elements(), {0, 0});
  for (Index i = 0; i < x.elements(); ++i) {
    const double term = left[i] * (request.get<bool>("product") ? right[i] : 1) /
                        double(request.get<Index>("divisor"));
    Estimate& sum = sums[i / matrix * columns + i % columns];
    sum.value += term;
    sum.error += std::isnan(term) ? 0 : 1e-6 * std::abs(term);
  }
  return sums;
}

std::vector<Estimate> bias_gradient(const Request& request) {
  const Tensor& dy = request.operands[request.get<Index>("bias_gradient_of")];
  const Index axes = dy.rank() - request.results[1].rank();
  return column_sums(
      {"column_sums",
       {dy},
       {request.results[1]},
       {{"first_axis", Index{0}}, {"axes", axes}, {"product", false}, {"divisor", Index{1}}}});
}

BeforeSteps contraction_sums(const Request& request) {
  const Sums sums = request.target == "matmul" ? matmul_sums(request) : convolution_sums(request);
  const Type lhs = request.operands[0].type, rhs = request.operands[1].type;
  const bool exact = is_byte(lhs) && is_byte(rhs);
  const double relative = lhs == kF64 || rhs == kF64 ? 1e-13 : 1e-5;
  // Winograd's error follows the largest sums, and one that cancels keeps the error of its terms.
  const double term = largest(factor(request, 0, 0)) * largest(factor(request, 1, 0));
  const double error =
      (exact ? 1e-14 : relative) * (largest(sums.values) + term * std::sqrt(sums.terms) / 4);
  const bool plain =
      exact && request.results[0].type == kI32 && request.get<std::string>("steps").empty();

  std::vector<Estimate> estimates;
  for (const double sum : sums.values) {
    // Whether a plain int32 result wraps is for the Python tests.
    const double conversion = !plain                   ? 0x1p-23 * exact * std::abs(sum)
                              : std::abs(sum) < 0x1p31 ? 0
                                                       : INFINITY;
    estimates.push_back({sum, std::isnan(sum) ? 0 : error + conversion});
  }
  return {estimates, relative};
}

}  // namespace

Expected expected_results(const Request& request) {
  if (request.target == "concatenate") return concatenation(request);
  if (request.is_attention()) return expected_attention(request);
  if (request.is_norm()) return expected_norm(request);
  if (request.is_channel_norm()) return expected_channel_norm(request);
  if (request.is_softmax()) return expected_softmax(request);
  if (request.results[0].elements() == 0) return Expected(request.results.size());
  if (request.target == "column_sums") return {column_sums(request)};
  if (request.target == "max_pool") return {max_pool(request)};
  const auto [values, relative] = request.is_contraction() ? contraction_sums(request)
                                  : request.is_weight_product()
                                      ? BeforeSteps{weight_product_sums(request), 1e-5}
                                      : elementwise_input(request);
  Expected expected(request.results.size(), values);
  apply_steps(request, relative, expected);
  if (request.attributes.contains("bias_gradient_of")) expected[1] = bias_gradient(request);
  return expected;
}

std::string mismatch(const std::vector<Tensor>& results, const Expected& expected) {
  for (std::size_t which = 0; which < results.size(); ++which) {
    const Values actual = results[which].values();
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const Estimate wanted = expected[which][i];
      if (agrees(results[which].type, actual[i], wanted)) continue;
      char text[200];
      std::snprintf(text, sizeof text, "element %zu of result %zu is %.17g, not %.17g within %g", i,
                    which, actual[i], wanted.value, wanted.error);
      return text;
    }
  }
  return "";
}

}  // namespace checks
