// The loop of TopK, for each_isa.inc.h.

#include "csrc/kernels/routing/cpu/ranking.inc.h"

void ChooseExperts(const TopKParams& p, int64_t begin, int64_t end) {
  const int64_t experts = p.experts;
  SmallArray<float, kFewExperts> score_buffer(experts), bias_buffer(experts);
  const float* bias = BiasOrZeros(p.bias, experts, bias_buffer.data());
  Ranking ranking(experts);
  int32_t* merits = ranking.merits();
  for (int64_t token = begin; token < end; ++token) {
    const float* scores = AsFloats(p.scores, token * experts, experts, score_buffer.data());
    for (int64_t e = 0; e < experts; ++e) merits[e] = Merit(scores[e], bias[e]);
    const int64_t* best = ranking.Best(p.k);
    for (int64_t j = 0; j < p.k; ++j) StoreChoice(p, token, j, best[j]);
  }
}
