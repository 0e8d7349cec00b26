// What InferMeta works on: the shapes, dtypes and attributes of one call.
#pragma once

#include "infermeta/common/checker.h"
#include "infermeta/common/schema.h"

namespace moe_ext {

// One entry per tensor of a list; none for an absent input.
using MetaTensors = std::vector<MetaTensor>;

class Meta : public Checker {
 public:
  // Runs InferMeta. `inputs` follow schema.inputs, and `attributes` schema.attributes.
  Meta(const Schema& schema, std::vector<MetaTensors> inputs,
       std::vector<AttributeValue> attributes);

  // Not present() if the input was left out, or if the variant lacks the port.
  const MetaTensor& operator[](const Port& port) const;
  const MetaTensors& List(const Port& port) const;

  template <class T>
  const T& operator[](const Attribute<T>& attribute) const {
    return std::get<T>(ValueOf(attribute));
  }

  // Does nothing if the variant lacks the port.
  void Set(const Port& port, MetaTensor tensor);

 private:
  void InferForward();
  void InferGradients(std::vector<MetaTensors>& inputs);
  void SetList(const Port& port, MetaTensors tensors);
  size_t IndexOf(const Port& port) const;
  const AttributeValue& ValueOf(const AnyAttribute& attribute) const;

  const Schema& schema_;
  std::vector<MetaTensors> tensors_;  // the variant's inputs, its outputs, and one left empty
  std::vector<AttributeValue> attributes_;
};

// The tensor behind ShapeOf.
MetaTensor ShapeCarrier(MetaTensor tensor);

}  // namespace moe_ext
