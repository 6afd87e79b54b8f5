#include "ffi/decode/convolution_chain.h"

#include "ffi/decode/convolution.h"
#include "ffi/decode/cpu_contraction.h"

namespace xdnn {
namespace {

// The call that layer `index` would be by itself, with a result that has no memory.
Call layer_call(const Call& chain, std::size_t index, Array x, std::span<Array> others) {
  Call call;
  const std::string prefix = std::to_string(index) + '.';
  for (const auto& [name, value] : chain.attributes) {
    if (name.starts_with(prefix)) call.attributes.emplace_back(name.substr(prefix.size()), value);
  }
  const auto shape = call.attribute<Integers>("result_shape");
  const auto type = call.attribute<std::int64_t>("result_type");
  require(x.rank() >= 3 && std::ranges::all_of(shape, [](Index size) { return size > 0; }),
          "a layer needs a spatial axis, and a result_shape of positive sizes");
  require(type >= 0 && type <= std::int64_t(DType::kU8), "result_type must be a factor's type");
  call.results = {{placeholder_address(), DType(type), {x.shape[0]}}};
  call.results[0].shape.append({shape.begin(), shape.end()});
  call.operands.push_back(std::move(x));
  std::ranges::move(others, std::back_inserter(call.operands));
  return call;
}

void require_bands(const Convolution& layer) {
  require(layer.outer_rank == 0 &&
              std::ranges::find(layer.steps, Op::kDropout, &Step::op) == layer.steps.end(),
          "a layer of a chain takes no outer axes or dropout");
  const SpatialAxis& axis = layer.axes[row_axis(layer)];
  require(axis.input > 0 && axis.padding <= (axis.kernel - 1) * axis.dilation &&
              (axis.output - 1) * axis.stride - axis.padding < axis.input,
          "in a chain, every window must overlap its input along the first spatial axis");
}

}  // namespace

ConvolutionChain ChainOfConvolutions::decode(Call& call) {
  const auto counts = call.attribute<Integers>("operand_counts");
  require(!counts.empty() && !call.operands.empty() && call.results.size() == 1,
          "a chain needs a layer, x and one result");
  ConvolutionChain chain;
  chain.layers.reserve(counts.size());
  std::span<Array> rest = std::span(call.operands).subspan(1);
  for (const Index count : counts) {
    require(count >= 0 && count <= std::ssize(rest), "operands are missing");
    const Array& x = chain.layers.empty() ? call.operands[0] : chain.layers.back().result;
    Call layer = layer_call(call, chain.layers.size(), x, rest.first(count));
    rest = rest.subspan(count);
    require_bands(chain.layers.emplace_back(CpuContraction<ConvolutionForward>::decode(layer)));
    chain.layers.back().fast_math = false;  // Winograd's tiles would depend on the bands.
  }
  Array& result = chain.layers.back().result;
  require(rest.empty(), "there are more operands than the layers take");
  require(result.type == call.results[0].type && result.shape == call.results[0].shape,
          "the result must be the last layer's");
  result.data = call.results[0].data;
  return chain;
}

}  // namespace xdnn
