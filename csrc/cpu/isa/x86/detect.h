// Which of x86's extensions this CPU has. On other architectures it has none.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#define XDNN_HAS(feature) __builtin_cpu_supports(feature)
#else
#define XDNN_HAS(feature) false
#endif

namespace xdnn::cpu::x86 {

inline bool has_avx2() { return XDNN_HAS("avx2") && XDNN_HAS("fma"); }

inline bool has_avx512() {
  return XDNN_HAS("avx512f") && XDNN_HAS("avx512bw") && XDNN_HAS("avx512dq") &&
         XDNN_HAS("avx512vl");
}

inline bool has_vnni() { return XDNN_HAS("avx512vnni"); }
inline bool has_bf16() { return XDNN_HAS("avx512bf16"); }

// Returns whether the process may use AMX from now on.
inline bool enable_amx() {
#ifdef __x86_64__
  constexpr unsigned kBf16TileInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return false;
  // Linux traps the first tile instruction of a process that has not asked for the registers.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return (edx & kBf16TileInt8) == kBf16TileInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace xdnn::cpu::x86

#undef XDNN_HAS
