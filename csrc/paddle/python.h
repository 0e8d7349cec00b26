// What the files that bind the operators to Python share.
#pragma once

#include "csrc/paddle/register.h"
// After convert.h.
#include "paddle/utils/pybind.h"

namespace moe_ext {

inline py::object ToPython(const paddle::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor));
}

// `inputs` has None, a value or a list of values for each input of the schema.
template <class Convert>
auto InputsOf(const Schema& schema, const py::handle* inputs, Convert convert) {
  std::vector<std::vector<decltype(convert(py::none(), ""))>> lists(schema.inputs.size());
  for (size_t i = 0; i < lists.size(); ++i) {
    const Port& port = *schema.inputs[i].port;
    if (inputs[i].is_none()) continue;
    if (port.kind == Port::Kind::kListInput) {
      lists[i].reserve(py::len(inputs[i]));
      for (py::handle item : inputs[i]) lists[i].push_back(convert(item, port.argument));
    } else {
      lists[i].push_back(convert(inputs[i], port.argument));
    }
  }
  return lists;
}

void BindCall(py::module_& module, const std::vector<RegisteredOp>& ops);

}  // namespace moe_ext
