#include "cpu/isa.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#ifdef XDNN_AVX512
#include <cpuid.h>
#include <sys/syscall.h>
#endif

namespace xdnn::cpu {
namespace {

Isa extend(Isa isa, std::string_view name, const KernelSet& set) {
  isa.name = name;
  if (set.byte_matvec) isa.byte_matvec = set.byte_matvec;
  for (Index i = set.microkernel_count; i-- > 0;) {
    isa.microkernels.insert(isa.microkernels.begin(), set.microkernels + i);
  }
  return isa;
}

// A new width of vectors keeps nothing of the instruction sets below it.
Isa vector_isa(std::string_view name, const KernelSet& set, const KernelSet& grouped,
               FindTransforms* transforms) {
  return extend(extend({name, set.routines, transforms, {}}, name, grouped), name, set);
}

#define XDNN_HAS __builtin_cpu_supports

#ifdef XDNN_AVX512
bool may_use_amx() {
  constexpr unsigned kBf16TileInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return false;
  // Linux traps the first tile instruction of a process that has not asked for the registers.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return (edx & kBf16TileInt8) == kBf16TileInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

void add_avx512(std::vector<Isa>& isas) {
  const auto add = [&](std::string_view name, const KernelSet& set) {
    isas.push_back(extend(isas.back(), name, set));
  };
  if (!XDNN_HAS("avx512f") || !XDNN_HAS("avx512bw") || !XDNN_HAS("avx512dq") ||
      !XDNN_HAS("avx512vl"))
    return;
  isas.push_back(vector_isa("avx512", kAvx512Kernels, kAvx512GroupedKernels, avx512_transforms));
  if (!XDNN_HAS("avx512vnni")) return;
  add("avx512_vnni", kVnniKernels);
  if (!XDNN_HAS("avx512bf16")) return;
  add("avx512_bf16", kBf16Kernels);
  if (may_use_amx()) add("amx", kAmxKernels);
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> isas = {
      vector_isa("portable", kPortableKernels, kPortableGroupedKernels, portable_transforms)};
#ifdef XDNN_AVX2
  if (XDNN_HAS("avx2") && XDNN_HAS("fma"))
    isas.push_back(vector_isa("avx2", kAvx2Kernels, kAvx2GroupedKernels, avx2_transforms));
#endif
#ifdef XDNN_AVX512
  if (isas.back().name == "avx2") add_avx512(isas);
#endif
#ifdef XDNN_STAND_INS
  isas.push_back(extend(isas.front(), "emulated_avx512_vnni", kEmulatedVnniKernels));
  isas.push_back(extend(isas.back(), "emulated_avx512_bf16", kEmulatedBf16Kernels));
  isas.push_back(extend(isas.back(), "emulated_amx", kEmulatedAmxKernels));
#endif
  return isas;
}

std::atomic<const Isa*> selected = nullptr;

struct Range {
  Index low, high;
};

// Of an operand's zero points, once the operand is seen as uint8.
Range zero_range(const Array& operand, const Array& zero) {
  const Index shift = operand.type == DType::kI8 ? 128 : 0;
  if (!zero.data || zero.elements() == 0) return {shift, shift};
  const auto* first = reinterpret_cast<const std::int32_t*>(zero.data);
  const auto [low, high] = std::minmax_element(first, first + zero.elements());
  return {*low + shift, *high + shift};
}

// The operand types of A that give exact sums, the fastest first. f64 is the 64-bit accumulator.
std::vector<DType> integer_types(const Contraction& problem, Demand demand, Range lhs, Range rhs) {
  const auto reach = [](Range zero) { return larger(zero.high, 255 - zero.low); };
  if (larger(reach(lhs), reach(rhs)) > INT16_MAX) return {DType::kF64};
  const double largest_sum = double(demand.terms) * double(reach(lhs) * reach(rhs));
  if (demand.depthwise) return {largest_sum <= 0x1p24 ? DType::kF32 : DType::kF64};
  const bool wraps = problem.steps.empty() && problem.result.type == DType::kI32;
  if (largest_sum >= 0x1p31 && !wraps) return {DType::kF64};
  // uint8 times int8 needs symmetric weights, and padding that uint8 can hold.
  const bool bytes = rhs.low == 128 && rhs.high == 128 && lhs.low >= 0 && lhs.high <= 255;
  return bytes ? std::vector{DType::kU8, DType::kI16} : std::vector{DType::kI16};
}

std::vector<DType> operand_types(const Contraction& problem, Demand demand) {
  const DType lhs = problem.lhs.type, rhs = problem.rhs.type;
  const Range lhs_zero = zero_range(problem.lhs, problem.lhs_zero);
  const Range rhs_zero = zero_range(problem.rhs, problem.rhs_zero);
  if (lhs == DType::kF64 || rhs == DType::kF64) return {DType::kF64};
  if (is_byte(lhs) && is_byte(rhs)) return integer_types(problem, demand, lhs_zero, rhs_zero);
  if (lhs == DType::kBF16 && rhs == DType::kBF16) return {DType::kBF16, DType::kF32};
  return {DType::kF32};
}

const Microkernel* find(const Isa& isa, DType type, Form form, Index columns) {
  const Microkernel* best = nullptr;
  for (const Microkernel* kernel : isa.microkernels) {
    if (kernel->a_type != type || kernel->form != form) continue;
    // A narrow kernel follows its wide one, and serves if it covers all the columns.
    if (!best || (kernel->row_run == best->row_run && kernel->rows > best->rows &&
                  kernel->columns >= columns)) {
      best = kernel;
    }
  }
  return best;
}

}  // namespace

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& current_isa() {
  const Isa* isa = selected.load();
  return isa ? *isa : supported_isas().front();
}

void use_isa(std::string_view name) {
  const auto& isas = supported_isas();
  const auto isa =
      std::find_if(isas.begin(), isas.end(), [&](const Isa& i) { return i.name == name; });
  if (isa == isas.end()) throw std::invalid_argument("this processor lacks " + std::string(name));
  selected = &*isa;
}

Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<Index>(reported, 256 << 10, 2 << 20);
#endif
  return 1 << 20;
}

const Microkernel* grouped_microkernel(const Isa& isa, const Convolution& problem) {
  const DType lhs = problem.lhs.type, rhs = problem.rhs.type;
  if (problem.groups == 1 || problem.channels != problem.features || lhs == DType::kF64 ||
      rhs == DType::kF64 || (is_byte(lhs) && is_byte(rhs)))
    return nullptr;
  const Form form = problem.pass == Pass::kWeights ? Form::kGroupedGradient : Form::kGrouped;
  for (const Microkernel* kernel : isa.microkernels) {
    if (kernel->form == form && kernel->depth_step == problem.channels) return kernel;
  }
  return nullptr;
}

const Microkernel& choose_microkernel(const Isa& isa, const Contraction& problem, Demand demand) {
  const std::vector<DType> types = operand_types(problem, demand);
  const Form form = demand.depthwise ? Form::kDepthwise : Form::kOuter;
  const Microkernel* kernel = nullptr;
  for (auto type = types.begin(); !kernel; ++type) kernel = find(isa, *type, form, demand.columns);

  // With few columns most lanes would idle. The dot form fills them, but ends with a sum across
  // each vector, which only a long enough sum repays.
  const Index lanes = isa.routines->vector_bytes / 4;
  if (form == Form::kOuter && types.back() == DType::kF32 && kernel->row_run == 1 &&
      2 * demand.columns <= lanes && 2 * demand.contiguous > lanes &&
      demand.terms >= 2 * demand.columns * lanes) {
    return *find(isa, DType::kF32, Form::kDot, demand.columns);
  }
  return *kernel;
}

}  // namespace xdnn::cpu
