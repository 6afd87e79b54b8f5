#include "cuda/tiles/tensor_core_tiles.h"

#include "cuda/tiles/tensor_core_unit.h"

namespace xdnn::cuda {
namespace {

// Two or three work-groups share a multiprocessor, so one multiplies while another waits. That is
// faster than one with a larger tile, or with more stages.
constexpr MatrixShape kSquareOfBytes = {.rows = 128,
                                        .columns = 128,
                                        .block_rows = 64,
                                        .block_columns = 64,
                                        .slices = 4,
                                        .rounds = 2,
                                        .resident = 2,
                                        .plain_loops = 4};
constexpr MatrixShape kSquare = [] {
  MatrixShape shape = kSquareOfBytes;
  shape.batch = 8;
  return shape;
}();
constexpr MatrixShape kTall = [] {
  MatrixShape shape = kSquare;
  shape.rows = 256, shape.columns = 64;
  return shape;
}();
// Bytes with a zero point pass through registers, of which the tall shape leaves too few.
constexpr MatrixShape kTallOfBytes = {.rows = 128,
                                      .columns = 64,
                                      .block_rows = 64,
                                      .block_columns = 32,
                                      .slices = 2,
                                      .stages = 4,
                                      .resident = 3,
                                      .plain_loops = 4};

template <class Element, MatrixShape kShape>
constexpr TileKernel on_tensor_cores(const char* name) {
  using Microkernel = MatrixMicrokernel<TensorCoreUnit<Element>, kShape>;
  static_assert(sizeof(typename TileLoop<Microkernel>::Memory) + 128 <= kMaxLocalBytes);
  TileKernel kernel = tile_kernel<Microkernel>(name, 16.0 / sizeof(Element));
  kernel.unaligned_speed = 2;  // The loads then take far longer than the products.
  return kernel;
}

}  // namespace

TileKernels tensor_core_tiles() {
  static constexpr TileKernel kKernels[] = {
      on_tensor_cores<BFloat16, kSquare>("bf16 tensor-core"),
      on_tensor_cores<BFloat16, kTall>("bf16 tensor-core"),
      on_tensor_cores<Float16, kSquare>("f16 tensor-core"),
      on_tensor_cores<Float16, kTall>("f16 tensor-core"),
      on_tensor_cores<std::int8_t, kSquareOfBytes>("int8 tensor-core"),
      on_tensor_cores<std::int8_t, kTallOfBytes>("int8 tensor-core")};
  return kKernels;
}

}  // namespace xdnn::cuda
