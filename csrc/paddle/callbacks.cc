#include "csrc/paddle/callbacks.h"

#include <stdexcept>

#include "infermeta/common/sharding.h"
#include "paddle/phi/core/enforce.h"

namespace moe_ext {
namespace {

std::vector<AttributeValue> ValuesOf(const Schema& schema, const PaddleAttributes& attributes) {
  std::vector<AttributeValue> values;
  // Paddle 2 does not show lists to the shape callbacks, which then see them as empty.
  const bool lacks_lists = attributes.size() < schema.attributes.size();
  size_t next = 0;
  for (const AnyAttribute* attribute : schema.attributes) {
    values.push_back(attribute->empty_value());
    if (lacks_lists && std::holds_alternative<std::vector<int64_t>>(values.back())) continue;
    const paddle::any& given = attributes.at(next++);
    // Paddle 3's IR forgets the element type of an empty list.
    const auto* untyped = paddle::any_cast<std::vector<int>>(&given);
    if (untyped != nullptr && untyped->empty()) continue;
    std::visit([&](auto& value) { value = paddle::any_cast<std::decay_t<decltype(value)>>(given); },
               values.back());
  }
  return values;
}

// Moves the first items of each joined list to the inputs that they stand for.
template <class List>
void Unjoin(const Schema& schema, std::vector<List>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    size_t list = i;
    while (schema.LeadsList(schema.inputs[list])) ++list;
    if (list == i || inputs[list].empty()) continue;
    inputs[i].push_back(std::move(inputs[list].front()));
    inputs[list].erase(inputs[list].begin());
  }
}

std::vector<Tensors> InputsOf(const Schema& schema, const paddle::CustomOpKernelContext& context) {
  std::vector<Tensors> inputs(schema.inputs.size());
  for (size_t i = 0, registered = 0; i < inputs.size(); ++i) {
    const Key key = schema.inputs[i];
    if (schema.LeadsList(key)) continue;
    const auto [begin, end] = context.InputRangeAt(registered++);
    if (begin == end && schema.order > 0 && key.order < schema.order) {
      throw std::runtime_error(
          std::string("backward has already run through this ") + schema.signature.name +
          " and freed what it kept; pass retain_graph=True to the earlier backward or grad call");
    }
    for (size_t at = begin; at < end; ++at) {
      inputs[i].push_back(FromPaddle(context.InputAt(at), key.port->argument));
    }
  }
  Unjoin(schema, inputs);
  return inputs;
}

void Run(const RegisteredOp& op, paddle::CustomOpKernelContext& context) {
  const Schema& schema = op.schema;
  if (op.body == nullptr) {
    throw std::runtime_error(schema.signature.name + std::string(" has no second-order gradient"));
  }
  Call call(schema, InputsOf(schema, context), ValuesOf(schema, context.Attrs()));
  op.body(call);
  size_t position = 0;
  for (const Tensors& list : call.Finish(/*with_private_outputs=*/true)) {
    for (const Tensor& output : list) {
      paddle::AssignTensorImpl(ToPaddle(output), context.MutableOutputAt(position++));
    }
  }
}

// `make` turns a shape or a dtype into a MetaTensor, and `take` turns it back.
template <class Fact, class Make, class Take>
std::vector<Fact> Infer(const Schema& schema, const std::vector<Fact>& facts,
                        const std::vector<std::vector<Fact>>& lists,
                        const PaddleAttributes& attributes, Make make, Take take) {
  std::vector<MetaTensors> inputs;
  auto fact = facts.begin();
  auto list = lists.begin();
  for (Key key : schema.inputs) {
    MetaTensors& input = inputs.emplace_back();
    if (schema.LeadsList(key)) continue;
    if (key.port->kind != Port::Kind::kListInput) {
      if (fact != facts.end()) input.push_back(make(*fact++));
    } else if (list != lists.end()) {
      for (const Fact& item : *list++) input.push_back(make(item));
    }
  }
  Unjoin(schema, inputs);
  const Meta meta(schema, std::move(inputs), ValuesOf(schema, attributes));
  std::vector<Fact> outputs;
  for (Key key : schema.outputs) {
    if (key.port->kind != Port::Kind::kListInput) {
      outputs.push_back(take(meta[*key.port]));
    } else {
      for (const MetaTensor& item : meta.List(*key.port)) outputs.push_back(take(item));
    }
  }
  return outputs;
}

// Paddle gives an absent input the shape [], which no operator takes. The dtype is a stand-in.
MetaTensor OfShape(const Shape& shape) {
  return shape.empty() || shape == kAbsentShape ? MetaTensor{} : MetaTensor{shape, "float32"};
}

}  // namespace

// Paddle aborts on exceptions of the standard types.
void RunKernel(const RegisteredOp& op, paddle::CustomOpKernelContext& context) {
  try {
    Run(op, context);
    if (op.schema.order == 2) after_second_order(context);
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(phi::errors::InvalidArgument("%s.", error.what()));
  } catch (const std::out_of_range& error) {
    PADDLE_THROW(phi::errors::OutOfRange("%s.", error.what()));
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(phi::errors::ResourceExhausted("%s is out of memory.", op.schema.signature.name));
  } catch (const std::logic_error& error) {
    PADDLE_THROW(phi::errors::Unavailable("%s.", error.what()));
  } catch (const std::runtime_error& error) {
    PADDLE_THROW(phi::errors::Unavailable("%s.", error.what()));
  }
}

std::vector<Shape> InferShapes(const Schema& schema, const std::vector<Shape>& shapes,
                               const std::vector<std::vector<Shape>>& lists,
                               const PaddleAttributes& attributes) {
  return Infer(schema, shapes, lists, attributes, OfShape,
               [](const MetaTensor& output) { return output.shape; });
}

DTypes InferDTypes(const Schema& schema, const DTypes& dtypes, const std::vector<DTypes>& lists,
                   const PaddleAttributes& attributes) {
  const auto make = [](phi::DataType dtype) { return MetaTensor{{}, DTypeName(dtype)}; };
  return Infer(schema, dtypes, lists, attributes, make, [](const MetaTensor& output) {
    // The dtype is undefined only if a check has failed, which the kernel will report.
    const phi::DataType dtype = DTypeNamed(output.dtype);
    return dtype == phi::DataType::UNDEFINED ? phi::DataType::FLOAT32 : dtype;
  });
}

#if MOE_PADDLE_MAJOR >= 3
phi::distributed::SpmdInfo InferSpmd(const Schema& schema,
                                     const std::vector<paddle::CustomSpmdInferTensorArg>& inputs,
                                     const PaddleAttributes& attributes) {
  using phi::distributed::DistMetaTensor;
  using phi::distributed::TensorDistAttr;
  std::vector<MetaTensors> metas;
  std::vector<Sharding> given;
  for (const auto& input : inputs) {
    const DistMetaTensor& tensor = paddle::get<DistMetaTensor>(input);
    const auto partial = tensor.dist_attr().partial_dims();
    given.push_back({tensor.dist_attr().dims_mapping(), {partial.begin(), partial.end()}});
    metas.push_back(
        {given.back().mesh_axes.empty() ? MetaTensor{} : OfShape(phi::vectorize(tensor.dims()))});
  }
  const auto& mesh = paddle::get<DistMetaTensor>(inputs[0]).dist_attr().process_mesh();
  const auto to_attr = [&](const Sharding& sharding) {
    TensorDistAttr attr(Shape(sharding.mesh_axes.size(), 1));
    attr.set_process_mesh(mesh);
    attr.set_dims_mapping(sharding.mesh_axes);
    attr.set_partial_status(sharding.partial);
    return attr;
  };

  const Meta meta(schema, std::move(metas), ValuesOf(schema, attributes));
  const InferredSharding inferred = InferSharding(schema, meta, given);
  phi::distributed::SpmdInfo info;
  for (const Sharding& input : inferred.inputs) info.first.emplace_back(to_attr(input));
  for (const Sharding& output : inferred.outputs) info.second.emplace_back(to_attr(output));
  return info;
}
#endif

}  // namespace moe_ext
