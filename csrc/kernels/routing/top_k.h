// Chooses each token's k best experts: best first, ties to the lower id, NaN last.
#pragma once

#include "csrc/kernels/common/array.h"
#include "csrc/kernels/common/context.h"

namespace moe_ext {

// Experts are compared by float32(score) + float32(bias).
struct TopKParams {
  int64_t tokens = 0;
  int64_t k = 0;
  int64_t experts = 0;
  Array scores;                  // [tokens, experts]
  Array bias;                    // [experts], optional
  int32_t* expert_id = nullptr;  // [tokens, k]
  void* weight = nullptr;        // [tokens, k]: the score alone, in its own dtype
};

void TopK(const CpuContext& context, const TopKParams& params);
void TopK(const GpuContext& context, const TopKParams& params);

constexpr int32_t kWorstMerit = INT32_MIN;

// An integer that is larger for the better score. Adding +0 first makes -0 tie with +0.
MOE_HOST_DEVICE int32_t Merit(float score, float bias) {
  const int32_t bits = BitCast<int32_t>(score + bias + 0.f), magnitude = bits & INT32_MAX;
  return magnitude > 0x7f800000 ? kWorstMerit : bits ^ (bits >> 31 & INT32_MAX);
}

// Below every ChoiceKey.
constexpr int64_t kNoChoice = INT64_MIN;

// Distinct within a token, and larger for the better expert.
MOE_HOST_DEVICE int64_t ChoiceKey(int32_t merit, int64_t expert) {
  return merit * (int64_t{1} << 32) + ~static_cast<uint32_t>(expert);
}

MOE_HOST_DEVICE int32_t ExpertOfKey(int64_t key) {
  return static_cast<int32_t>(~static_cast<uint32_t>(key));
}

MOE_HOST_DEVICE void StoreChoice(const TopKParams& p, int64_t token, int64_t j, int64_t key) {
  const int32_t expert = ExpertOfKey(key);
  p.expert_id[token * p.k + j] = expert;
  CopyElement(p.scores, token * p.experts + expert, p.weight, token * p.k + j);
}

}  // namespace moe_ext
