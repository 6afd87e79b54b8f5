// The tile kernels that every device has.
#include "gpu/general/register_microkernel.h"

namespace xdnn::gpu {
namespace {

// With 128 registers, one loop for all directions would spill. Intel's GPUs give it twice as many.
#ifdef __CUDACC__
constexpr int kLargeLoops = 4;
#else
constexpr int kLargeLoops = 1;
#endif

constexpr RegisterShape kLarge = {128, 128, 16, 8, 8, 2, kLargeLoops};
constexpr RegisterShape kHigh = {128, 64, 16, 8, 8, 3, 1};
constexpr RegisterShape kWide = {64, 128, 16, 8, 8, 3, 1};
constexpr RegisterShape kIntegers = {128, 64, 16, 8, 8, 3};
// These two also take the products that do not fit 32 bits.
constexpr RegisterShape kSquare = {32, 32, 16, 4, 4, 8, 0, 64};
constexpr RegisterShape kTall = {128, 8, 8, 4, 4, 8, 0, 64};

}  // namespace

TileKernels general_tiles() {
  static constexpr TileKernel kKernels[] = {
      tile_kernel<RegisterMicrokernel<float, kLarge>>("float"),
      tile_kernel<RegisterMicrokernel<float, kHigh>>("float"),
      tile_kernel<RegisterMicrokernel<float, kWide>>("float"),
      tile_kernel<RegisterMicrokernel<float, kSquare>>("float"),
      tile_kernel<RegisterMicrokernel<float, kTall>>("float"),
      tile_kernel<RegisterMicrokernel<std::int32_t, kIntegers>>("integer"),
      tile_kernel<RegisterMicrokernel<std::int32_t, kSquare>>("integer"),
      tile_kernel<RegisterMicrokernel<std::int32_t, kTall>>("integer")};
  return kKernels;
}

}  // namespace xdnn::gpu
