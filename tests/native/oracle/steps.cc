#include "oracle/steps.h"

#include <algorithm>
#include <array>
#include <span>
#include <sstream>

namespace checks {
namespace {

using Values = std::vector<double>;

double at_least(double v, double a) { return v < a || std::isnan(a) ? a : v; }
double at_most(double v, double a) { return v > a || std::isnan(a) ? a : v; }
double sigmoid(double v) { return (1 + std::tanh(v / 2)) / 2; }
double softplus(double v) { return v > 40 ? v : std::log1p(std::exp(v)); }
double relu6(double v) { return at_most(at_least(v, 0), 6); }
double swish_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

double gelu_slope(double x) {
  const double factor = std::sqrt(2 / M_PI), u = factor * (x + 0.044715 * x * x * x);
  return (1 + std::tanh(u) + x * factor * (1 + 3 * 0.044715 * x * x) / std::pow(std::cosh(u), 2)) /
         2;
}

std::uint32_t philox(std::uint64_t index, std::uint32_t key0, std::uint32_t key1) {
  std::array<std::uint32_t, 4> c = {std::uint32_t(index >> 2), std::uint32_t(index >> 34), 0, 0};
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const std::uint64_t p = std::uint64_t{0xd2511f53} * c[0], q = std::uint64_t{0xcd9e8d57} * c[2];
    c = {std::uint32_t(q >> 32) ^ c[1] ^ key0, std::uint32_t(q),
         std::uint32_t(p >> 32) ^ c[3] ^ key1, std::uint32_t(p)};
  }
  return c[index & 3];
}

// The operands are the rate, two words of the key, and two of the first element's index.
void apply_dropout(const std::vector<Values>& operands, const List& shape, const Index* strides,
                   double relative, std::vector<Estimate>& sums) {
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const auto word = [&](int operand) { return std::uint32_t(operands[operand][i]); };
    std::uint64_t index = std::uint64_t{word(4)} << 32 | word(3), rest = i;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      index += rest % shape[axis] * strides[axis];
    const double rate = operands[0][i];
    auto& [value, error] = sums[i];
    if (philox(index, word(1), word(2)) < std::floor(float(rate) * 0x1p32)) {
      value = error = 0;
    } else if (!std::isnan(value)) {
      value /= 1 - rate;
      error = (error + relative * std::abs(value)) / (1 - rate) + relative * std::abs(value);
    }
  }
}

// The formulas are smooth or monotonic, but for tests of equality, so the worst case is at an end.
Estimate through(const StepKind& kind, Estimate v, double a, double b, double relative) {
  const double value = kind.formula(v.value, a, b);
  if (v.is_open()) return v;
  const double reach = std::isnan(v.value) ? 0 : v.error + relative * std::abs(v.value);
  const double near_operand = std::abs(v.value - a) <= reach ? a : v.value;
  double error = 0;
  for (const double x : {v.value - reach, near_operand, v.value + reach}) {
    const double other = kind.formula(x, a, b);
    if (std::isnan(other) != std::isnan(value) || std::abs(other) > 1e30) return {0, INFINITY};
    if (!std::isnan(value)) error = std::max(error, std::abs(other - value));
  }
  if (std::isnan(value)) return {value, 0};
  if (error > 0.1 * (1 + std::abs(value))) return {0, INFINITY};
  return {value, error + relative * (std::abs(value) + 0.1)};
}

}  // namespace

const std::vector<StepKind>& step_kinds() {
  using namespace std;
#define STEP(name, operands, formula)                                                    \
  StepKind {                                                                             \
    name, operands, [](double v, [[maybe_unused]] double a, [[maybe_unused]] double b) { \
      return double(formula);                                                            \
    }                                                                                    \
  }
  static const vector<StepKind> kinds = {
      STEP("relu", 0, at_least(v, 0)),
      STEP("relu6", 0, relu6(v)),
      STEP("silu", 0, sigmoid(v) * v),
      STEP("gelu", 0, v / 2 * (1 + tanh(sqrt(2 / M_PI) * (v + 0.044715 * v * v * v)))),
      STEP("gelu_erf", 0, v / 2 * (1 + erf(v / sqrt(2)))),
      STEP("sigmoid", 0, sigmoid(v)),
      STEP("tanh", 0, tanh(v)),
      STEP("softplus", 0, softplus(v)),
      STEP("mish", 0, tanh(softplus(v)) * v),
      STEP("hard_sigmoid", 0, relu6(v + 3) / 6),
      STEP("hard_swish", 0, relu6(v + 3) / 6 * v),
      STEP("exp", 0, exp(v)),
      STEP("log", 0, log(v)),
      STEP("sqrt", 0, sqrt(v)),
      STEP("square", 0, pow(v, 2)),
      STEP("abs", 0, abs(v)),
      STEP("round", 0, nearbyint(v)),
      STEP("leaky_relu", 1, v < 0 ? a * v : v),
      STEP("elu", 1, v > 0 ? v : a * expm1(v)),
      STEP("swish", 1, sigmoid(a * v) * v),
      STEP("linear", 2, v * a + b),
      STEP("clip", 2, at_most(at_least(v, a), b)),
      STEP("pow", 2, pow(v, b) * a),
      STEP("add", 1, v + a),
      STEP("sub", 1, v - a),
      STEP("mul", 1, v * a),
      STEP("div", 1, v / a),
      STEP("min", 1, at_most(v, a)),
      STEP("max", 1, at_least(v, a)),
      STEP("eq", 1, v == a),
      STEP("ne", 1, v != a),
      STEP("lt", 1, v < a),
      STEP("le", 1, v <= a),
      STEP("gt", 1, v > a),
      STEP("ge", 1, v >= a),
      STEP("sum", 2, v + a * b),
      STEP("quantize", 2, isnan(v / a) ? b : v / a + b),
      STEP("relu_gradient", 1, a > 0 ? v : 0),
      STEP("relu6_gradient", 1, a > 0 && a < 6 ? v : 0),
      STEP("silu_gradient", 1, v * swish_slope(a)),
      STEP("gelu_gradient", 1, v * gelu_slope(a)),
      STEP("gelu_erf_gradient", 1,
           v * ((1 + erf(a / sqrt(2))) / 2 + a * exp(-a * a / 2) / sqrt(2 * M_PI))),
      STEP("sigmoid_gradient", 1, v * sigmoid(a) * sigmoid(-a)),
      STEP("tanh_gradient", 1, v / pow(cosh(a), 2)),
      STEP("softplus_gradient", 1, v * sigmoid(a)),
      STEP("mish_gradient", 1,
           v * (tanh(softplus(a)) + a * sigmoid(a) / pow(cosh(softplus(a)), 2))),
      STEP("hard_sigmoid_gradient", 1, abs(a) < 3 ? v / 6 : 0),
      STEP("hard_swish_gradient", 1, v * (relu6(a + 3) + (abs(a) < 3 ? a : 0)) / 6),
      STEP("leaky_relu_gradient", 2, a >= 0 ? v : v * b),
      STEP("elu_gradient", 2, a > 0 ? v : v * b * exp(a)),
      STEP("swish_gradient", 2, v * swish_slope(a * b)),
  };
#undef STEP
  return kinds;
}

// All of them if `count` is negative.
static void apply_first(Index count, const Request& request, double relative,
                        std::vector<Estimate>& sums) {
  const List& shape = request.results[0].shape;
  auto operand = request.operands.begin() + request.main_operands();
  const auto take = [&](Index operands) {
    std::vector<Values> taken;
    while (operands-- > 0) taken.push_back(operand++->broadcast(shape));
    return taken;
  };
  const Index* strides = request.get<List>("index_strides").data();
  std::istringstream names(request.get<std::string>("steps"));
  for (std::string name; count-- != 0 && std::getline(names, name, ',');) {
    if (name == "dropout") {
      apply_dropout(take(5), shape, strides, relative, sums);
      strides += shape.size();
      continue;
    }
    const bool quantized = name.ends_with(":quantized");
    const StepKind& kind =
        *std::ranges::find(step_kinds(), name.substr(0, name.find(':')), &StepKind::name);
    const std::vector<Values> operands = take(kind.operands + 2 * quantized);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      double a = kind.operands > 0 ? operands[0][i] : 0;
      if (quantized) a = (a - operands[2][i]) * operands[1][i];
      const double b = kind.operands > 1 ? operands.back()[i] : 0;
      // The power may overflow f32 before a small factor would bring it back.
      if (name.starts_with("pow") && std::abs(std::pow(sums[i].value, b)) > 1e30)
        sums[i] = {0, INFINITY};
      const double before = std::abs(sums[i].value);
      sums[i] = through(kind, sums[i], a, b, relative);
      // A slope near 0 is a difference of terms near 1.
      if (name.find("_gradient") != name.npos && !std::isnan(before))
        sums[i].error += relative * before;
    }
  }
}

void apply_steps(const Request& request, double relative,
                 std::vector<std::vector<Estimate>>& results) {
  if (request.attributes.contains("kept_after"))
    apply_first(request.get<Index>("kept_after"), request, relative, results.back());
  apply_first(-1, request, relative, results[0]);
}

}  // namespace checks
