// The table of instruction sets.
#include "built_isas.h"
#include "cpu/isa/isa.h"
#include "cpu/isa/x86/detect.h"

namespace xdnn::cpu {

// CMake writes XDNN_BUILT_ISAS, which applies a macro to the name of each set that it compiles.
#define XDNN_DECLARE(isa)          \
  namespace isa {                  \
  extern const KernelSet kKernels; \
  }
XDNN_BUILT_ISAS(XDNN_DECLARE)

namespace {

// Null if this build lacks the set.
constexpr const KernelSet* kernels(std::string_view name) {
#define XDNN_FIND(isa) \
  if (name == #isa) return &isa::kKernels;
  XDNN_BUILT_ISAS(XDNN_FIND)
  return nullptr;
}

bool always() { return true; }

// So far all sets share one record. A set that needs other values overrides them in its own.
constexpr Tuning kTuning;

constexpr IsaDefinition kTable[] = {
    {"portable", "", always, kernels("portable"), &kTuning},
    {"avx2", "portable", x86::has_avx2, kernels("avx2"), &kTuning},
    {"avx512", "avx2", x86::has_avx512, kernels("avx512"), &kTuning},
    {"avx512_vnni", "avx512", x86::has_vnni, kernels("avx512_vnni"), &kTuning},
    {"avx512_bf16", "avx512_vnni", x86::has_bf16, kernels("avx512_bf16"), &kTuning},
    {"amx", "avx512_bf16", x86::enable_amx, kernels("amx"), &kTuning},
#ifdef XDNN_STAND_INS
    {"emulated_avx512_vnni", "portable", always, kernels("emulated_avx512_vnni"), &kTuning, true},
    {"emulated_avx512_bf16", "emulated_avx512_vnni", always, kernels("emulated_avx512_bf16"),
     &kTuning, true},
    {"emulated_amx", "emulated_avx512_bf16", always, kernels("emulated_amx"), &kTuning, true},
#endif
};

}  // namespace

std::span<const IsaDefinition> isa_table() { return kTable; }

}  // namespace xdnn::cpu
