#include "ffi/decode/normalized_input.h"

#include "ffi/decode/channel_norm.h"
#include "ffi/decode/convolution.h"

namespace xdnn {
namespace {

// Checks the first three operands and the statistics as the whole batch norm would.
ChannelNorm decode_norm(const Call& call, std::span<const Array> statistics) {
  Call whole = {
      {call.operands.begin(), call.operands.begin() + 3}, {call.operands[0]}, call.attributes};
  whole.results.insert(whole.results.end(), statistics.begin(), statistics.end());
  ChannelNorm norm = BatchNorm::decode(whole);
  require(norm.example_axes == 0 && norm.group_size == 1 && norm.steps.empty(),
          "the norm must be a batch norm without steps");
  norm.result = {};
  return norm;
}

}  // namespace

NormStatistics BatchNormStatistics::decode(Call& call) {
  require(call.operands.size() == 3 && call.results.size() == 3,
          "there must be three operands and three results");
  return {decode_norm(call, call.results)};
}

NormalizedConvolution decode_normalized(Pass pass, Call& call) {
  require(call.operands.size() == 7 && call.results.size() == 1,
          "there must be seven operands and one result");
  ChannelNorm norm = decode_norm(call, std::span(call.operands).subspan(3, 3));
  call.operands.erase(call.operands.begin() + 1, call.operands.end() - 1);
  return {decode_convolution(pass, call), std::move(norm)};
}

}  // namespace xdnn
