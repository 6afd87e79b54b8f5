// The microkernel and blocks of a matmul, and whether it packs B.
#pragma once

#include "cpu/gemm/kernel_choice.h"
#include "cpu/gemm/packing.h"
#include "cpu/matmul/matrices.h"

namespace xdnn::cpu {

struct MatmulPlan {
  explicit MatmulPlan(const Matmul& problem)
      : matrices(problem),
        isa(current_isa()),
        tuning(*isa.tuning),
        kernel(choose_microkernel(
            isa, matrices.problem,
            {matrices.slices * matrices.depth, matrices.columns, matrices.depth})),
        blocking(Blocking::of(tuning, kernel, matrices.depth, matrices.columns)),
        chunks(larger(ceil_div(matrices.depth, blocking.depth), 1)) {
    const Matrix b = matrices.b(0, 0);
    const bool packing_pays = kernel.row_run > 1 || kernel.a_type == DType::kU8;
    const Index passes = smaller(matrices.depth, matrices.columns) < tuning.matvec_small_side ? 1
                         : packing_pays ? tuning.matvec_passes_with_vnni_or_amx
                                        : tuning.matvec_passes;
    in_place = matrices.rows <= passes * kMatvecRows && matrices.depth > 0 &&
               kernel.sum_type != DType::kF64 && (b.row_stride == 1 || b.column_stride == 1);
  }

  // A piece is one chunk of K in one slice.
  Index pieces() const { return matrices.slices * chunks; }

  const Matrices matrices;
  const Isa& isa;
  const Tuning& tuning;
  const Microkernel& kernel;
  const Blocking blocking;
  const Index chunks;  // In the K of one slice.
  bool in_place;       // Whether B is read without packing.
};

}  // namespace xdnn::cpu
