#include "csrc/paddle/operator.h"

#include <algorithm>
#include <stdexcept>

namespace moe_ext {
namespace {

size_t PositionOf(const Keys& keys, Key key) {
  return std::find(keys.begin(), keys.end(), key) - keys.begin();
}

Meta CheckedMeta(const Schema& schema, const std::vector<Tensors>& inputs,
                 std::vector<AttributeValue> attributes) {
  std::vector<MetaTensors> metas;
  metas.reserve(inputs.size());
  for (const Tensors& list : inputs) metas.emplace_back(list.begin(), list.end());
  Meta meta(schema, std::move(metas), std::move(attributes));
  if (!meta.error().empty()) throw std::invalid_argument(meta.error());
  return meta;
}

const Tensor kAbsent;

}  // namespace

Call::Call(const Schema& schema, std::vector<Tensors> inputs,
           std::vector<AttributeValue> attributes)
    : meta(CheckedMeta(schema, inputs, std::move(attributes))),
      schema_(schema),
      inputs_(std::move(inputs)),
      device(inputs_) {
  outputs_.reserve(schema.outputs.size());
  for (Key output : schema.outputs) outputs_.emplace_back(meta.List(*output.port).size());
}

const Tensors& Call::InList(Key key) const {
  static const Tensors none;
  const size_t position = PositionOf(schema_.inputs, key);
  return position < inputs_.size() ? inputs_[position] : none;
}

const Tensor& Call::In(Key key) const {
  const Tensors& list = InList(key);
  return list.empty() ? kAbsent : list[0];
}

bool Call::Wants(Key key, size_t item) const {
  const size_t position = PositionOf(schema_.outputs, key);
  if (position == schema_.outputs.size()) return false;
  if (schema_.order != 1 || !schema_.variant.joined_as) return true;
  const std::vector<int64_t>& frozen = meta[kFrozenItems];
  return !std::binary_search(frozen.begin(), frozen.end(), static_cast<int64_t>(position + item));
}

Tensor* Call::Find(Key key, size_t item) {
  return Wants(key, item) ? &outputs_[PositionOf(schema_.outputs, key)].at(item) : nullptr;
}

const Tensor& Call::Out(Key key, size_t item) {
  Tensor* output = Find(key, item);
  if (output == nullptr) return kAbsent;
  if (!output->present()) *output = device.Empty(meta.List(*key.port)[item]);
  return *output;
}

void Call::SetOut(Key key, Tensor tensor, size_t item) {
  Tensor* output = Find(key, item);
  if (output == nullptr) return;
  // Paddle may overwrite an output in place, so it must not share an input's memory.
  for (const Tensors& list : inputs_) {
    for (const Tensor& input : list) {
      if (input.present() && input.impl == tensor.impl) tensor = device.Copy(input);
    }
  }
  *output = std::move(tensor);
}

std::vector<Tensors> Call::Finish(bool with_private_outputs) {
  size_t count = 0;
  for (Key key : schema_.outputs) {
    const Port& port = *key.port;
    if (port.kind == Port::Kind::kPrivateOutput && !with_private_outputs) break;
    // The size of an output may have depended on the data.
    if (const Tensor* source =
            port.shape_of && key.order == 0 ? Find(*port.shape_of, 0) : nullptr) {
      SetOut(key, device.Empty(ShapeCarrier(*source)));
    }
    Tensors& list = outputs_[count++];
    for (size_t item = 0; item < list.size(); ++item) {
      if (list[item].present()) continue;
      const MetaTensor& full = meta.List(port)[item];
      list[item] = Wants(key, item) ? device.Zeros(full) : device.Empty({{0}, full.dtype});
    }
  }
  outputs_.resize(count);
  return std::move(outputs_);
}

Operator::Operator(const Signature& signature, Body forward, Body backward, Body second_order)
    : signature(signature), bodies{forward, backward, second_order} {
  All().push_back(this);
}

std::vector<const Operator*>& Operator::All() {
  static std::vector<const Operator*> operators;
  return operators;
}

}  // namespace moe_ext
