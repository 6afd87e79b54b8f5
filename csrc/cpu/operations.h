// The CPU backend. Problems must be checked already, and have some result that is not empty.
#pragma once

#include <string>

#include "common/packed_layout.h"
#include "common/problems/attention.h"
#include "common/problems/channel_norm.h"
#include "common/problems/column_sums.h"
#include "common/problems/concatenation.h"
#include "common/problems/convolution.h"
#include "common/problems/convolution_chain.h"
#include "common/problems/elementwise.h"
#include "common/problems/matmul.h"
#include "common/problems/max_pool.h"
#include "common/problems/norm.h"
#include "common/problems/quantized_matmul.h"
#include "common/problems/softmax.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

// Each operation has `run`, and `kernel_name`, which says for people what `run` would choose and
// reads no array.

void run(const ColumnSums& problem, const Threads& threads);
std::string kernel_name(const ColumnSums& problem);

void run(const Attention& problem, const Threads& threads);
std::string kernel_name(const Attention& problem);

void run(const Concatenation& problem, const Threads& threads);
std::string kernel_name(const Concatenation& problem);

void run(const MaxPool& problem, const Threads& threads);
std::string kernel_name(const MaxPool& problem);

void run(const Convolution& problem, const Threads& threads);
std::string kernel_name(const Convolution& problem);
// The layout that weights which never change should be given. If they are packed already, the one
// that they must have.
PackedLayout best_packing(const Convolution& problem);

void run(const ConvolutionChain& problem, const Threads& threads);
std::string kernel_name(const ConvolutionChain& problem);

void run(const Elementwise& problem, const Threads& threads);
std::string kernel_name(const Elementwise& problem);

void run(const Matmul& problem, const Threads& threads);
std::string kernel_name(const Matmul& problem);
PackedLayout best_packing(const Matmul& problem);

void run(const Norm& problem, const Threads& threads);
std::string kernel_name(const Norm& problem);

void run(const ChannelNorm& problem, const Threads& threads);
std::string kernel_name(const ChannelNorm& problem);

void run(const DequantizingMatmul& problem, const Threads& threads);
std::string kernel_name(const DequantizingMatmul& problem);

void run(const QuantizingMatmul& problem, const Threads& threads);
std::string kernel_name(const QuantizingMatmul& problem);

void run(const Softmax& problem, const Threads& threads);
std::string kernel_name(const Softmax& problem);

}  // namespace xdnn::cpu
