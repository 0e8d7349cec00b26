#include "csrc/kernels/activation/glu_kernel.h"
#include "tests/support/native/call.h"

namespace moe_ext::testing {

static GluInput ReadGluInput(const Call& call) {
  GluInput in;
  call.ReadAll("rows width dtype x weight weight_dtype", in.rows, in.width, in.dtype, in.x,
               in.weight, in.weight_dtype);
  call.ReadAll("kind alpha limit up_shift interleaved", in.glu.kind, in.glu.alpha, in.glu.limit,
               in.glu.up_shift, in.glu.interleaved);
  return in;
}

MOE_CALL(GatedActivation) { GatedActivation(context, {ReadGluInput(call), call.Get<void*>("y")}); }

MOE_CALL(GatedActivationGrad) {
  GluGradParams p{ReadGluInput(call)};
  call.ReadAll("dy dx dweight", p.dy, p.dx, p.dweight);
  GatedActivationGrad(context, p);
}

}  // namespace moe_ext::testing
