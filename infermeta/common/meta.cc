#include "infermeta/common/meta.h"

#include <algorithm>

namespace moe_ext {
namespace {

MetaTensor Carried(MetaTensor carrier) {
  if (!carrier.shape.empty()) carrier.shape.pop_back();
  return carrier;
}

}  // namespace

MetaTensor ShapeCarrier(MetaTensor tensor) {
  tensor.shape.push_back(0);
  return tensor;
}

Meta::Meta(const Schema& schema, std::vector<MetaTensors> inputs,
           std::vector<AttributeValue> attributes)
    : schema_(schema),
      tensors_(schema.variant.inputs.size() + schema.variant.outputs.size() + 1),
      attributes_(std::move(attributes)) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (schema.inputs[i].order == 0) SetList(*schema.inputs[i].port, std::move(inputs[i]));
  }
  schema.order == 0 ? InferForward() : InferGradients(inputs);
}

void Meta::InferForward() {
  schema_.signature.infer_meta(*this);
  for (Key output : schema_.outputs) {
    const Port& port = *output.port;
    if (port.shape_of) Set(port, ShapeCarrier((*this)[*port.shape_of]));
    if (!(*this)[port].present()) Fail(std::string("InferMeta did not set ") + port.name);
    Allocatable((*this)[port]);
  }
}

// Each gradient has the shape and dtype of its port. An absent one stands for zeros.
void Meta::InferGradients(std::vector<MetaTensors>& inputs) {
  const Signature& signature = schema_.signature;
  for (Key kept : schema_.variant.kept) {
    if (kept.port->shape_of) Set(*kept.port->shape_of, Carried((*this)[*kept.port]));
  }
  (signature.recover ? signature.recover : signature.infer_meta)(*this);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Key key = schema_.inputs[i];
    if (key.order == 0) continue;
    const std::string name =
        key.port->argument + std::string(key.order == 1 ? "_grad" : "_grad_grad");
    const MetaTensors& expected = List(*key.port);
    if (inputs[i].size() > expected.size())
      return Fail("backward cannot tell the shape of " + name);
    for (size_t j = 0; j < inputs[i].size(); ++j) {
      if (!inputs[i][j].present()) continue;
      inputs[i][j].name = name.c_str();
      HasDType(inputs[i][j], {expected[j].dtype});
      Shaped(inputs[i][j], "of its tensor", expected[j].shape);
    }
  }
}

size_t Meta::IndexOf(const Port& port) const {
  const Variant& variant = schema_.variant;
  const Keys& keys = port.is_input() ? variant.inputs : variant.outputs;
  const size_t position = std::find(keys.begin(), keys.end(), port) - keys.begin();
  if (position == keys.size()) return tensors_.size() - 1;
  return position + (port.is_input() ? 0 : variant.inputs.size());
}

const MetaTensors& Meta::List(const Port& port) const { return tensors_[IndexOf(port)]; }

const MetaTensor& Meta::operator[](const Port& port) const {
  static const MetaTensor absent;
  const MetaTensors& list = List(port);
  return list.empty() ? absent : list[0];
}

void Meta::SetList(const Port& port, MetaTensors tensors) {
  for (MetaTensor& tensor : tensors) tensor.name = port.argument;
  tensors_[IndexOf(port)] = std::move(tensors);
}

void Meta::Set(const Port& port, MetaTensor tensor) {
  const size_t index = IndexOf(port);
  if (index + 1 == tensors_.size()) return;
  tensor.name = port.argument;
  tensors_[index].resize(1);
  tensors_[index][0] = std::move(tensor);
}

const AttributeValue& Meta::ValueOf(const AnyAttribute& attribute) const {
  const auto& declared = schema_.attributes;
  return attributes_.at(std::find(declared.begin(), declared.end(), &attribute) - declared.begin());
}

}  // namespace moe_ext
