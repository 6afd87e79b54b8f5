// The row kernels of layer norm and RMS norm. Compiled once for each width of vectors.
#include "cpu/kernels/rows/moments.h"
#include "cpu/kernels/simd/math.h"

namespace xdnn::cpu {
namespace {

template <DType Type>
[[gnu::flatten, gnu::noinline]] void add_rows(Rows sum, Rows x, Rows residual, Index rows,
                                              Index columns) {
  const Index whole = columns / kPairLanes * kPairLanes;
  for (Index m = 0; m < rows; ++m) {
    const Byte *a = x[m], *b = residual[m];
    Byte* target = sum[m];
    for (Place place = {0}; place.column < whole; place.column += kPairLanes)
      place.store<Type>(target, place.load<Type>(a) + place.load<Type>(b));
    for (Index n = whole; n < columns; n += kWordLanes) {
      const Index at = n * size_of(Type), count = smaller(columns - n, kWordLanes);
      store_as<float, Type>(
          target + at, load_as<float, Type>(a + at, count) + load_as<float, Type>(b + at, count),
          count);
    }
  }
}

void add(Rows sum, FloatRows x, Rows residual, Index rows, Index columns) {
  with_float_type(x.type, [&](auto tag) { add_rows<tag()>(sum, x, residual, rows, columns); });
}

// For each row, the normalised value is `(x - mean) * r + offset`. The variance adds `slope` times
// that value to dx / r.
struct alignas(kVectorBytes) RowFactors {
  float r[kMaxBlockRows], offset[kMaxBlockRows], slope[kMaxBlockRows];

  XDNN_INLINE RowFactors(const NormBlock& block, const Moments& moments, bool backward) {
    for (Index m = 0; m < block.rows; m += kWordLanes) {
      const Floats root = Math<float>::sqrt(load<Floats>(moments.variance + m) + block.epsilon);
      const Floats inverse = 1 / (root + block.epsilon_outside);
      store(r + m, inverse);
      store(offset + m, -load<Floats>(moments.mean_rest + m) * inverse);
      if (backward)
        store(slope + m, root == 0 ? Floats{} : -load<Floats>(moments.covariance + m) / root);
    }
  }
};

constexpr int kNoActivation = -1;

// `Activation` is an index into kNormActivations.
template <DType X, DType Y, int Activation>
[[gnu::flatten, gnu::noinline]] void normalize_rows(const NormBlock& block,
                                                    const Moments& moments) {
  const RowFactors factors(block, moments, false);
  const RowWalk walk(block.columns);
  for (Index m = 0, scale_row = 0; m < block.rows; ++m) {
    const Byte *x = block.x[m], *scale = block.scale[scale_row], *bias = block.bias[scale_row];
    Byte* y = block.result[m];
    const Index next = m * block.next_stride * size_of(X);
    const std::uintptr_t next_x = block.next_x + next, next_residual = block.next_second + next;
    const Pair mean(moments.mean[m]), r(factors.r[m]), offset(factors.offset[m]);
    walk([&](const Place& place) {
      place.prefetch<X>(next_x);
      place.prefetch<X>(next_residual);
      Pair v = ((place.load<X>(x) - mean) * r + offset) * place.load(scale) + place.load(bias);
      if constexpr (Activation != kNoActivation) {
        constexpr Op kOp = kNormActivations[Activation];
        v = {apply_op<Math<float>>(kOp, v.low, Floats{}, Floats{}),
             apply_op<Math<float>>(kOp, v.high, Floats{}, Floats{})};
      }
      place.store<Y>(y, v);
    });
    if (++scale_row == block.period) scale_row = 0;
  }
}

void normalize(const NormBlock& block, const Moments& moments) {
  with_float_type(block.x.type, [&]<DType X>(TypeTag<X>) {
    if (block.activation) {
      with_constant<std::size(kNormActivations)>(
          block.activation - kNormActivations + 1,
          [&](auto number) { normalize_rows<X, X, number() - 1>(block, moments); });
    } else {
      with_float_type(block.result.type,
                      [&](auto y) { normalize_rows<X, y(), kNoActivation>(block, moments); });
    }
  });
}

template <DType X, DType Dy, DType Dx>
[[gnu::flatten, gnu::noinline]] void differentiate_rows(const NormBlock& block,
                                                        const Moments& moments) {
  const RowFactors factors(block, moments, true);
  const RowWalk walk(block.columns);
  for (Index m = 0, scale_row = 0; m < block.rows; ++m) {
    const Byte *x = block.x[m], *dy = block.dy[m], *scale = block.scale[scale_row];
    const Byte* addend = block.addend.at(m, 0).data;
    Byte *dx = block.result[m], *dscale = block.dscale[scale_row], *dbias = block.dbias[scale_row];
    const Index next = m * block.next_stride;
    const std::uintptr_t next_x = block.next_x + next * size_of(X),
                         next_dy = block.next_second + next * size_of(Dy),
                         next_addend = block.next_addend + next * size_of(Dx);
    const Pair mean(moments.mean[m]), r(factors.r[m]), offset(factors.offset[m]);
    const Pair gradient_mean(moments.gradient_mean[m]), slope(factors.slope[m]);
    walk([&](const auto& last_or_whole) {
      const Place& place = last_or_whole;
      place.prefetch<X>(next_x);
      place.prefetch<Dy>(next_dy);
      const Pair normalised = (place.load<X>(x) - mean) * r + offset, d = place.load<Dy>(dy);
      Pair v = (d * place.load(scale) - gradient_mean + normalised * slope) * r;
      if (addend) {
        place.prefetch<Dx>(next_addend);
        v = v + place.load<Dx>(addend);
      }
      place.store(dscale, place.load(dscale) + last_or_whole.terms(d * normalised));
      place.store(dbias, place.load(dbias) + last_or_whole.terms(d));
      place.store<Dx>(dx, v);
    });
    if (++scale_row == block.period) scale_row = 0;
  }
}

void differentiate(const NormBlock& block, const Moments& moments) {
  with_float_type(block.x.type, [&]<DType X>(TypeTag<X>) {
    with_float_type(block.dy.type, [&]<DType Dy>(TypeTag<Dy>) {
      (block.result.type == X ? differentiate_rows<X, Dy, X>
                              : differentiate_rows<X, Dy, DType::kF32>)(block, moments);
    });
  });
}

}  // namespace

namespace XDNN_ISA {

extern const NormKernels kNormKernels = {add, measure, normalize, differentiate};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
