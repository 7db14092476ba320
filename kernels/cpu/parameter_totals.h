#ifndef KERNELS_CPU_PARAMETER_TOTALS_H_
#define KERNELS_CPU_PARAMETER_TOTALS_H_

#include <algorithm>

#include "kernels/general/program.h"
#include "normd/kernels/elements.h"

namespace normd::internal {

// dscale, dbias or a small daddend in float64, while its terms are added up.
class ParameterTotals {
 public:
  // The memory that any one of them needs.
  static size_t Bytes(const Form& form, bool small_addend = false) {
    const int64_t addend = small_addend ? Elements(form, kDaddend) : 0;
    return std::max({Elements(form, kDscale), Elements(form, kDbias), addend}) * sizeof(double);
  }

  ParameterTotals(const Program& program, Operand out, void* memory)
      : program_(program), out_(out), totals_(static_cast<double*>(memory)) {
    std::fill_n(totals_, Elements(program.form, out), 0);
  }

  double* At(int64_t offset) const { return totals_ + offset; }

  void Store() const {
    const int64_t elements = Elements(program_.form, out_);
    for (int64_t i = 0; i < elements; ++i)
      StoreElement(program_.data[out_], program_.form.dtype[out_], i, totals_[i]);
  }

  // An output of this shape has no gaps.
  static int64_t Elements(const Form& form, Operand out) {
    int64_t elements = form.has(out) ? 1 : 0;
    for (int i = 0; i < form.rank; ++i)
      elements *= form.axes[i].stride[out] != 0 ? form.axes[i].extent : 1;
    return elements;
  }

 private:
  const Program& program_;
  const Operand out_;
  double* const totals_;
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_PARAMETER_TOTALS_H_
