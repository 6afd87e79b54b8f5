// Runs the kernel that is planned for a contraction, and adds up the parts of K.
#include "gpu/operations.h"

#include "gpu/general/plan.h"

namespace xdnn::gpu {
namespace {

// Adds every `kKept`-th part to each of the first `kKept`, so that no work-item adds very many.
struct FoldParts {
  static constexpr int kThreads = 128, kKept = 32;
  float* sums;
  Index elements, parts;

  XDNN_DEVICE void operator()(Item item) const {
    const Index first = item.group() * kThreads + item.thread(), stride = kKept * elements;
    if (first >= stride) return;
    float total = 0;
    for (Index i = first; i < parts * elements; i += stride) total += sums[i];
    sums[first] = total;
  }
};

struct FinishIntegers {
  static constexpr int kThreads = 128;
  SumTarget output;
  Index parts;

  XDNN_DEVICE void operator()(Item item) const {
    Index index = item.group() * kThreads + item.thread();
    if (index >= output.elements) return;
    const auto* sums = reinterpret_cast<const std::int32_t*>(output.partial_sums) + index;
    std::int64_t total = 0;
    for (Index part = 0; part < parts; ++part) total += sums[part * output.elements];
    const Index column = output.columns.take(index);
    output.epilogue.store_integer(index, column, total);
  }
};

void add_parts(const Contraction& problem, const SumTarget& output, Index parts, Stream& stream) {
  if (are_integers(problem.lhs.type, problem.rhs.type)) {
    return stream.launch(FinishIntegers{output, parts},
                         ceil_div(output.elements, FinishIntegers::kThreads));
  }
  auto* sums = reinterpret_cast<float*>(output.partial_sums);
  if (parts > 2 * FoldParts::kKept) {
    stream.launch(FoldParts{sums, output.elements, parts},
                  ceil_div(FoldParts::kKept * output.elements, FoldParts::kThreads));
    parts = FoldParts::kKept;
  }
  finish(output.epilogue, sums, output.elements, stream, parts);
}

FactorView view_of(const Factor& factor) {
  return {factor.data, reinterpret_cast<const std::int32_t*>(factor.zero_point.data), factor.type};
}

template <class AnyProblem>
void run_products(const AnyProblem& problem, Stream& stream, TileKernels device_kernels) {
  const Index elements = problem.result.elements();
  if (elements == 0) return;
  const Products products = as_products(problem);
  const Plan plan = make_plan(products, device_kernels);
  const Epilogue epilogue = prepare_epilogue(problem, stream);
  Byte* partial_sums = plan.parts > 1 ? stream.workspace<Byte>(4 * plan.parts * elements) : nullptr;
  const Operands operands = {view_of(*products.lhs),
                             view_of(*products.rhs),
                             {epilogue, Divisor64(epilogue.columns), partial_sums, elements},
                             plan.parts,
                             ColumnSteps::of(problem)};
  for (const Product& product : products.list)
    (plan.tiles ? plan.tiles->run : run_strips)(product, operands, stream);
  if (plan.parts > 1) add_parts(problem, operands.output, plan.parts, stream);
}

template <class AnyProblem>
std::string describe(const AnyProblem& problem, TileKernels device_kernels) {
  const auto [tiles, parts] = make_plan(as_products(problem), device_kernels);
  const std::string name = tiles ? std::to_string(tiles->rows) + "x" +
                                       std::to_string(tiles->columns) + " " + tiles->name + " tiles"
                                 : "depthwise strips";
  return parts > 1 ? name + ", in " + std::to_string(parts) + " parts" : name;
}

}  // namespace

bool has_aligned_runs(const Product& product, const Axis& axis, const FactorView& factor,
                      Index Place::* member, Index length) {
  if (axis.step.*member != 1 || axis.size % length != 0) return false;
  if (member == &Place::lhs && axis.padded_axis() >= 0) return false;
  int unaligned = 0;
  for (const Axes* axes : {&product.batch, &product.rows, &product.columns, &product.depth}) {
    for (const Axis& other : *axes) unaligned += other.step.*member % length != 0;
  }
  return unaligned == 1 && product.origin.*member % length == 0 &&
         is_aligned(factor.data, length * size_of(factor.type));
}

void run(const Convolution& problem, Stream& stream, TileKernels device_kernels) {
  run_products(problem, stream, device_kernels);
}

void run(const Matmul& problem, Stream& stream, TileKernels device_kernels) {
  run_products(problem, stream, device_kernels);
}

std::string kernel_name(const Convolution& problem, TileKernels device_kernels) {
  return describe(problem, device_kernels);
}

std::string kernel_name(const Matmul& problem, TileKernels device_kernels) {
  return describe(problem, device_kernels);
}

}  // namespace xdnn::gpu
