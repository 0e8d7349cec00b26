// Sharding rules for Paddle's auto-parallel mode.
//
// A rule names the axes of each input and output, as in "nh,sk->sh". Tokens (s) and the hidden axis
// (h) may stay sharded; the others are gathered. An output that lacks a sharded axis is a partial
// sum over it, unless it is empty (axis 0).
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace moe_ext {

constexpr int64_t kReplicated = -1;

struct Sharding {
  std::vector<int64_t> mesh_axes;  // for each tensor axis, or kReplicated; empty if it is absent
  std::vector<int64_t> partial;    // mesh axes over which the tensor is a partial sum
};

struct InferredSharding {
  std::vector<Sharding> inputs, outputs;
};

InferredSharding InferSharding(std::string_view rule, const std::vector<Sharding>& inputs);

}  // namespace moe_ext
