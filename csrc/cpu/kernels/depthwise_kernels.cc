// The sliding kernels. contracts/depthwise.h says what they compute.
//
// A tile is one vector of channels of `Pixels` outputs. Its taps come in runs, and then one by one.
#include "cpu/kernels/contracts/depthwise.h"
#include "cpu/kernels/epilogue/light_steps.h"
#include "cpu/kernels/gemm/prefetcher.h"
#include "cpu/kernels/simd/numbers.h"

namespace xdnn::cpu {
namespace {

template <DType Type, int Taps, int Stride>
struct Run {
  static constexpr int kTaps = Taps;

  // Loads each input once, and calls `visit(input, pixel, tap)` for all that use it.
  template <int Pixels, class Visit>
  static XDNN_INLINE void slide(const Byte* const* inputs, Index channel, Visit visit) {
    XDNN_UNROLL
    for (int i = 0; i < (Pixels - 1) * Stride + Taps; ++i) {
      const Floats input = load_as<float, Type>(inputs[i] + channel * size_of(Type), kWordLanes);
      XDNN_UNROLL
      for (int tap = 0; tap < Taps; ++tap) {
        const int position = i - tap;
        if (position >= 0 && position % Stride == 0 && position / Stride < Pixels)
          visit(input, position / Stride, tap);
      }
    }
  }

  // Calls `visit(run, inputs, taps)` for each run of the tile at this pixel and channel.
  template <class Visit>
  static XDNN_INLINE void for_each(const DepthwiseLine& line, Index pixel, Index channel,
                                   Visit visit) {
    const auto take = [&]<class R>(R run, Index first) {
      for (Index row = 0; row < line.tap_rows; ++row) {
        visit(run, line.inputs[row] + pixel * Stride + first,
              line.taps[row] + first * line.tap_stride + 4 * channel);
      }
    };
    Index tap = 0;
    for (; tap + Taps <= line.taps_in_row; tap += Taps) take(Run{}, tap);
    for (; tap < line.taps_in_row; ++tap) take(Run<Type, 1, Stride>{}, tap);
  }
};

// So many rows of three taps in f32. Such a tile is so short that looping over
// its runs would take a quarter of its time.
template <int TapRows, int Stride>
struct SmallWindow {
  template <class Visit>
  static XDNN_INLINE void for_each(const DepthwiseLine& line, Index pixel, Index channel,
                                   Visit visit) {
    XDNN_UNROLL
    for (int row = 0; row < TapRows; ++row) {
      visit(Run<DType::kF32, 3, Stride>{}, line.inputs[row] + pixel * Stride,
            line.taps[row] + 4 * channel);
    }
  }
};

template <int Pixels, class Runs>
[[gnu::flatten, gnu::noinline]] void convolve_tiles(const DepthwiseLine& arguments) {
  // The compiler knows that no store changes these copies.
  const DepthwiseLine line = arguments;
  const LightSteps steps = line.steps ? *line.steps : LightSteps();
  Prefetcher prefetcher(line.prefetches, line.prefetch_count,
                        ceil_div(line.channels, kWordLanes) * ceil_div(line.pixels, Pixels));
  for (Index pixel = 0; pixel < line.pixels; pixel += Pixels) {
    for (Index channel = 0; channel < line.channels; channel += kWordLanes) {
      if (!prefetcher.is_done()) prefetcher.step();
      Floats sums[Pixels][1] = {};
      Runs::for_each(line, pixel, channel, [&]<class R>(R, auto inputs, const Byte* taps) {
        Floats weights[R::kTaps];
        XDNN_UNROLL
        for (int t = 0; t < R::kTaps; ++t) weights[t] = load<Floats>(taps + t * line.tap_stride);
        R::template slide<Pixels>(inputs, channel,
                                  [&](Floats x, int p, int t) { sums[p][0] += x * weights[t]; });
      });
      Byte* const* outputs = line.outputs + pixel;
      apply_light_steps(steps, outputs, 4 * channel, sums);
      if (line.output_type == DType::kF32) {
        XDNN_UNROLL
        for (int p = 0; p < Pixels; ++p) store(outputs[p] + 4 * channel, sums[p][0]);
        continue;
      }
      XDNN_UNROLL
      for (int p = 0; p < Pixels; p += 2) {
        const int other = p + 1 < Pixels ? p + 1 : p;
        Halves pair[2];
        store(pair, Simd::pair_to_bf16(sums[p][0], sums[other][0]));
        store(outputs[p] + 2 * channel, pair[0]);
        if (other > p) store(outputs[other] + 2 * channel, pair[1]);
      }
    }
    finish_light_steps(line.steps, line.outputs + pixel, smaller(line.pixels - pixel, Pixels), 0,
                       4 * line.channels);
  }
}

// Takes the whole tiles from `pixel` on, and returns the pixel after them.
template <int Pixels, class Runs>
[[gnu::flatten, gnu::noinline]] Index add_gradient_tiles(const DepthwiseLine& arguments,
                                                         Index pixel, Prefetcher& prefetcher) {
  const DepthwiseLine line = arguments;
  for (; pixel + Pixels <= line.pixels; pixel += Pixels) {
    for (Index channel = 0; channel < line.channels; channel += kWordLanes) {
      prefetcher.step();
      Floats y[Pixels];
      const auto load_outputs = [&]<DType Type>(TypeTag<Type>) {
        XDNN_UNROLL
        for (int p = 0; p < Pixels; ++p)
          y[p] =
              load_as<float, Type>(line.outputs[pixel + p] + channel * size_of(Type), kWordLanes);
      };
      line.output_type == DType::kF32 ? load_outputs(TypeTag<DType::kF32>{})
                                      : load_outputs(TypeTag<DType::kBF16>{});
      Runs::for_each(line, pixel, channel, [&]<class R>(R, auto inputs, Byte* taps) {
        Floats sums[R::kTaps] = {};
        R::template slide<Pixels>(inputs, channel,
                                  [&](Floats x, int p, int t) { sums[t] += x * y[p]; });
        XDNN_UNROLL
        for (int t = 0; t < R::kTaps; ++t, taps += line.tap_stride)
          store(taps, load<Floats>(taps) + sums[t]);
      });
    }
  }
  return pixel;
}

// Calls `body` with the `Run` that leaves few taps over.
template <class Body>
XDNN_INLINE void with_run(const DepthwiseLine& line, Body body) {
  const auto with = [&]<DType Type, int Taps>() {
    line.stride == 1 ? body(Run<Type, Taps, 1>{}) : body(Run<Type, Taps, 2>{});
  };
  using enum DType;
  const Index taps = line.taps_in_row;
  if (line.input_type == kBF16)
    return taps == 3 ? with.template operator()<kBF16, 3>() : with.template operator()<kBF16, 2>();
  if (taps == 2 || taps == 4) return with.template operator()<kF32, 2>();
  if (taps < 7 ? taps != 5 : taps == 9) return with.template operator()<kF32, 3>();
  if (taps % 5 < taps % 7) return with.template operator()<kF32, 5>();
  with.template operator()<kF32, 7>();
}

template <int TapRows>
void convolve_small_window(const DepthwiseLine& line) {
  line.stride == 1 ? convolve_tiles<7, SmallWindow<TapRows, 1>>(line)
                   : convolve_tiles<7, SmallWindow<TapRows, 2>>(line);
}

void convolve(const DepthwiseLine& line) {
  if (line.taps_in_row == 3 && line.input_type == DType::kF32) {
    if (line.tap_rows == 3) return convolve_small_window<3>(line);
    if (line.tap_rows == 2) return convolve_small_window<2>(line);
  }
  with_run(line, [&]<class Runs>(Runs) {
    // More sums hide the latency of a multiply-add better.
    constexpr int kLongTile = kRegisters == 32 ? 14 : 8;
    const bool is_long = round_up(line.pixels, kLongTile) <= round_up(line.pixels, 7);
    is_long ? convolve_tiles<kLongTile, Runs>(line) : convolve_tiles<7, Runs>(line);
  });
}

void add_gradient(const DepthwiseLine& line) {
  Prefetcher prefetcher(line.prefetches, line.prefetch_count,
                        ceil_div(line.channels, kWordLanes) * ceil_div(line.pixels, 7));
  with_run(line, [&]<class Runs>(Runs) {
    Index pixel = add_gradient_tiles<7, Runs>(line, 0, prefetcher);
    if (pixel < line.pixels) pixel = add_gradient_tiles<3, Runs>(line, pixel, prefetcher);
    if (pixel < line.pixels) add_gradient_tiles<1, Runs>(line, pixel, prefetcher);
  });
}

}  // namespace

namespace XDNN_ISA {

extern const DepthwiseKernels kDepthwiseKernels = {convolve, add_gradient};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
