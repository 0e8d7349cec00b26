#ifdef MOE_WITH_CUDA
#include "csrc/ops/gpu_stream.h"

CUstream_st* moe_ext::CurrentStream(const paddle::Tensor& tensor) { return tensor.stream(); }
#endif
