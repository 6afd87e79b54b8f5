// Scalar stand-ins for the VNNI, BF16 and AMX instructions, under the real kernel templates, so
// that their packing and loops are tested on every processor. Only development builds have them.
#include "cpu/kernels/gemm/matrix_tiles.h"
#include "cpu/kernels/quantized/group_tiles.h"

namespace xdnn::cpu {
namespace {

using ByteTypes = IntegerTypes<DType::kU8, DType::kI8>;

template <DType A>
std::uint32_t add_words(std::uint32_t sum, std::uint32_t a, std::uint32_t b) {
  using Left = std::conditional_t<A == DType::kI8, std::int8_t, std::uint8_t>;
  for (int shift = 0; shift < 32; shift += 8) sum += Left(a >> shift) * std::int8_t(b >> shift);
  return sum;
}

template <DType>
float add_words(float sum, std::uint32_t a, std::uint32_t b) {
  sum += bits_as<float>(a & 0xffff0000) * bits_as<float>(b & 0xffff0000);
  return sum + bits_as<float>(a << 16) * bits_as<float>(b << 16);
}

template <class Types>
struct ByLane : Types {
  using Sums = Vector<typename Types::Sum>;
  static Sums add_product(Sums sums, Words a, Words b) {
    for (int lane = 0; lane < kLanes<float>; ++lane)
      sums[lane] = add_words<Types::kA>(sums[lane], a[lane], b[lane]);
    return sums;
  }
};

struct ScalarUnit {
  static inline thread_local std::uint32_t tiles[8][kTileRows][kTileBytes / 4];
  static inline thread_local bool configured = false;

  static void acquire() { configured = true; }
  static void release() { configured = false; }

  template <int Register>
  static void zero() {
    std::memset(tiles[Register], 0, sizeof tiles[Register]);
  }

  template <int Register>
  static void load(const Byte* from, Index stride) {
    for (auto& row : tiles[Register])
      std::memcpy(row, std::exchange(from, from + stride), kTileBytes);
  }

  template <int Register>
  static void stream(const Byte* from, Index stride) {
    load<Register>(from, stride);
  }

  template <int Register>
  static void store(Byte* to, Index stride) {
    // The hardware faults too.
    if (!configured) __builtin_trap();
    for (auto& row : tiles[Register]) std::memcpy(std::exchange(to, to + stride), row, kTileBytes);
  }

  template <DType Type, int C, int A, int B>
  static void multiply() {
    using Sum = std::conditional_t<Type == DType::kBF16, float, std::uint32_t>;
    auto &c = tiles[C], &a = tiles[A], &b = tiles[B];
    for (int m = 0; m < kTileRows; ++m) {
      for (int k = 0; k < kTileRows; ++k) {
        for (int n = 0; n < kTileRows; ++n) {
          c[m][n] =
              bits_as<std::uint32_t>(add_words<Type>(bits_as<Sum>(c[m][n]), a[m][k], b[k][n]));
        }
      }
    }
  }
};

constexpr Microkernel kVnni[] = {outer_kernel<ByLane<ByteTypes>, 6, 4>("int8 VNNI stand-in")};
using Quads = QuadArithmetic<ByLane<ByteTypes>>;
constexpr QuantizedKernels kVnniGroups = quantized_kernels<Quads, Quads>("VNNI stand-in");
constexpr Microkernel kBf16[] = {outer_kernel<ByLane<Bf16Types>, 6, 4>("bf16 stand-in")};
constexpr Microkernel kAmx[] = {
    matrix_kernel<ScalarUnit, Bf16Types>("bf16 AMX stand-in"),
    matrix_kernel<ScalarUnit, ByteTypes>("int8 AMX stand-in"),
    matrix_kernel<ScalarUnit, IntegerTypes<DType::kI8, DType::kI8>>("signed int8 AMX stand-in")};

}  // namespace

namespace emulated_avx512_vnni {
extern const KernelSet kKernels = {kVnni, 1, nullptr, &kVnniGroups};
}
namespace emulated_avx512_bf16 {
extern const KernelSet kKernels = {kBf16, 1};
}
namespace emulated_amx {
extern const KernelSet kKernels = {kAmx, 3};
}

}  // namespace xdnn::cpu
