#include "csrc/ops/register.h"

#include "infermeta/sharding.h"

#if MOE_PADDLE_MAJOR >= 3
namespace moe_ext {

using phi::distributed::DistMetaTensor;
using phi::distributed::TensorDistAttr;

phi::distributed::SpmdInfo InferSpmd(const char* rule,
                                     const std::vector<paddle::CustomSpmdInferTensorArg>& inputs) {
  std::vector<Sharding> given;
  for (const auto& input : inputs) {
    const TensorDistAttr& attr = paddle::get<DistMetaTensor>(input).dist_attr();
    const auto partial = attr.partial_dims();
    given.push_back({attr.dims_mapping(), {partial.begin(), partial.end()}});
  }
  const auto& mesh = paddle::get<DistMetaTensor>(inputs[0]).dist_attr().process_mesh();
  const auto to_attr = [&](const Sharding& sharding) {
    TensorDistAttr attr(Shape(sharding.mesh_axes.size(), 1));
    attr.set_process_mesh(mesh);
    attr.set_dims_mapping(sharding.mesh_axes);
    attr.set_partial_status(sharding.partial);
    return attr;
  };

  const InferredSharding inferred = InferSharding(rule, given);
  phi::distributed::SpmdInfo info;
  for (const Sharding& input : inferred.inputs) info.first.emplace_back(to_attr(input));
  for (const Sharding& output : inferred.outputs) info.second.emplace_back(to_attr(output));
  return info;
}

}  // namespace moe_ext
#endif
