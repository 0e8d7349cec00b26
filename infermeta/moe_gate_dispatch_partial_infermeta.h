#pragma once

#include "infermeta/dispatch_grad_infermeta.h"

namespace moe_ext {

// -> y, combine_weights_out, scatter_index, scatter_index_rev, expert_offset, expert_nums_local,
//    grad_row, y_shape, table_shape
// Without padding, the number of rows depends on the data and is kUnknown.
Inferred MoeGateDispatchPartialInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                         const MetaTensor& expert_id, int64_t k, int64_t capacity,
                                         int64_t num_experts, bool use_pad,
                                         int64_t expert_start_index, int64_t expert_end_index,
                                         bool reverse_token_drop);

}  // namespace moe_ext
