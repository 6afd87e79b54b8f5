#include "calls/corruptions.h"

#include <algorithm>
#include <iterator>

namespace checks {
namespace {

Tensor& any_tensor(Random& random, Request& request) {
  return random.element(random.one_in(3) ? request.results : request.operands);
}

Attribute& any_attribute(Random& random, Request& request) {
  return std::next(request.attributes.begin(), random.between(0, request.attributes.size() - 1))
      ->second;
}

List& any_list(Random& random, Request& request) {
  while (true) {
    if (List* list = std::get_if<List>(&any_attribute(random, request))) return *list;
  }
}

// Zero points must be constant over each sum, wherever the sums now run, so all get one value.
void refill(Random& random, Request& request) {
  request.attributes.erase("seven_bit_weights");
  const Index zero = random.of({0, 3, INT32_MIN, INT32_MAX});
  for (std::size_t i = 0; i < request.operands.size(); ++i) {
    Tensor& operand = request.operands[i];
    operand.fill(random);
    for (Index n = 0; i < 4 && operand.type == kI32 && n < operand.elements(); ++n)
      operand.set_int32(n, zero);
  }
}

Index extreme(Random& random) {
  const Index large = Index{1} << random.of({16, 24, 31, 32, 36, 39, 40, 41, 62});
  return random.of({INT64_MIN, -large, Index{-1}, Index{0}, large - 1, large, large, INT64_MAX,
                    random.between(1, 9), random.between(1, 200)});
}

}  // namespace

void break_call(Random& random, Request& request) {
  auto &operands = request.operands, &results = request.results;
  std::string& steps = std::get<std::string>(request.attributes["steps"]);
  // With these optional parts, some of the changes below would leave a valid call.
  request.attributes.erase("rounds_factors");
  request.attributes.erase("seven_bit_weights");
  if (request.attributes.erase("bias_gradient_of")) results.erase(results.begin() + 1);
  // A concatenation takes any number of arrays.
  switch (random.between(request.target == "concatenate" ? 3 : 0, 11)) {
    case 0:
      operands.resize(random.between(0, operands.size() - 1));
      break;
    case 1:
      operands.push_back(Tensor(operands.back()));
      break;
    case 2:
      results.resize(
          random.of({0, request.is_attention() || request.is_norm() || request.is_channel_norm()
                            ? 6
                            : 3}),
          Tensor(results[0]));
      break;
    case 3:
      any_tensor(random, request).shape.push_back(1);
      break;
    case 4:
      any_tensor(random, request).type =
          random.of({request.is_attention() ? XLA_FFI_DataType_U16 : kBool, XLA_FFI_DataType_S16,
                     XLA_FFI_DataType_S64, XLA_FFI_DataType_C64,
                     request.is_weight_product() ? XLA_FFI_DataType_U16 : kI4,
                     XLA_FFI_DataType_F8E5M2, XLA_FFI_DataType_TOKEN, XLA_FFI_DataType_INVALID});
      break;
    case 5:
      operands[random.between(0, request.is_contraction())].type = random.of({kI32, kU32});
      break;
    case 6:
      request.attributes.erase("fast_math");  // A call may lack these.
      request.attributes.erase("kept_after");
      request.attributes.erase("divisor");
      request.attributes.erase(
          std::next(request.attributes.begin(), random.between(0, request.attributes.size() - 1)));
      break;
    case 7: {
      Attribute &attribute = any_attribute(random, request), other;
      do {
        other = random.of<Attribute>(
            {true, Index{1}, List{1}, std::string("1"), 1.f, std::vector<std::int32_t>{1}});
      } while (other.index() == attribute.index());
      attribute = other;
      break;
    }
    case 8:
      any_list(random, request).push_back(1);
      break;
    case 9:
      steps += random.of({",rellu", ",,relu", ",add", ",dropout", ",relu:quantized", ":", " "});
      break;
    case 10:
      if (request.is_contraction()) {
        request.attributes["zero_points"] = !request.get<bool>("zero_points");
      } else {
        operands[0].type = random.of({kF64, kI8, request.target == "max_pool" ? kF16 : kU8});
      }
      break;
    default:
      // Sizes whose product overflows, in an array that is empty all the same.
      List& shape = any_tensor(random, request).shape;
      shape.resize(std::max<std::size_t>(shape.size(), 3));
      std::ranges::fill(shape, Index{1} << 40);
      random.element(shape) = 0;
  }
  refill(random, request);
}

void disturb_call(Random& random, Request& request) {
  for (Index changes = random.of({1, 1, 2, 3}); changes > 0; --changes) {
    Tensor& tensor = any_tensor(random, request);
    List& list = any_list(random, request);
    const Index kind = random.between(0, 7);
    if (kind == 0) tensor.type = random.of({kF32, kF64, kBF16, kF16, kI8, kU8, kI32, kU32});
    if (kind == 1 && request.is_convolution()) request.attributes["groups"] = extreme(random);
    if (kind == 1 && request.target == "concatenate") request.attributes["axis"] = extreme(random);
    if (kind == 1 && request.target == "column_sums")
      request.attributes[random.of({"first_axis", "axes", "divisor"})] = extreme(random);
    if (kind == 1 && request.is_attention()) request.attributes["length_axis"] = extreme(random);
    if (kind == 1 && request.is_norm()) request.attributes["axes"] = extreme(random);
    if (kind == 1 && request.is_channel_norm())
      request.attributes[random.of({"example_axes", "group_size"})] = extreme(random);
    if (kind == 6 && request.attributes.contains("keep_sum"))
      request.attributes[random.of({"residual", "keep_sum"})] = random.one_in(2);
    if (kind == 2) std::swap(random.element(request.operands), random.element(request.operands));
    if ((kind == 3 || kind == 4) && tensor.rank() > 0) {
      Index& size = random.element(tensor.shape);
      size = random.of({Index{0}, Index{1}, size / 2, size + 1, 2 * size});
    }
    if (kind >= 5 && !list.empty()) random.element(list) = extreme(random);
  }
  refill(random, request);
}

}  // namespace checks
