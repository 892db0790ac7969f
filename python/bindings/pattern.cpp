#include "pattern.hpp"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "arrays.hpp"

namespace forebay::python {
namespace {

using Number = std::array<std::byte, 8>;

template <class T>
bool store(T value, Number& to) {
  std::memcpy(to.data(), &value, sizeof value);
  return true;
}

template <class T>
bool store_if_in_range(long long value, Number& to) {
  return std::in_range<T>(value) && store(static_cast<T>(value), to);
}

bool store_number(nb::handle value, char code, std::size_t bytes, Number& to) {
  if (PyBool_Check(value.ptr())) return code == 'b' && store(value.is(Py_True), to);
  if (PyFloat_CheckExact(value.ptr()) && code == 'f') {
    const double real = PyFloat_AS_DOUBLE(value.ptr());
    if (bytes == 8) return store(real, to);
    return bytes == 4 && std::abs(real) <= std::numeric_limits<float>::max() &&
           store(static_cast<float>(real), to);
  }
  if (!PyLong_CheckExact(value.ptr())) return false;
  int overflow = 0;
  const long long whole = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) return false;
  if (code == 'i' && bytes == 8) return store_if_in_range<std::int64_t>(whole, to);
  if (code == 'i' && bytes == 4) return store_if_in_range<std::int32_t>(whole, to);
  return code == 'u' && bytes == 1 && store_if_in_range<std::uint8_t>(whole, to);
}

}  // namespace

Pattern::Pattern(nb::handle spec)
    : ndarray_(nb::module_::import_("numpy").attr("ndarray")),
      dtype_name_(nb::steal<nb::str>(PyUnicode_InternFromString("dtype"))),
      root_(compile(spec)) {}

Pattern::Node Pattern::compile(nb::handle spec) {
  Node node;
  if (nb::isinstance<nb::tuple>(spec)) {
    for (const nb::handle child : spec) node.children.push_back(compile(child));
  } else if (nb::isinstance<nb::dict>(spec)) {
    for (const auto [key, child] : nb::borrow<nb::dict>(spec)) {
      node.keys.push_back(nb::borrow(key));
      node.children.push_back(compile(child));
    }
  } else {
    node.dtype = nb::borrow(spec);
    node.scalar_type = spec.attr("type");
    node.code = *nb::str(spec.attr("kind")).c_str();
    node.bytes = nb::cast<std::size_t>(spec.attr("itemsize"));
    ++leaves_;
  }
  return node;
}

bool Pattern::match(nb::handle sample, Match& found) const {
  found.arrays.reserve(leaves_);
  found.numbers.reserve(leaves_);
  found.owners.reserve(leaves_);
  return match(root_, sample, found);
}

bool Pattern::match(const Node& node, nb::handle value, Match& found) const {
  if (node.dtype.is_valid()) return match_leaf(node, value, found);
  PyObject* container = value.ptr();
  const bool is_dict = !node.keys.empty();
  if (is_dict ? !PyDict_CheckExact(container)
              : !PyTuple_CheckExact(container) && !PyList_CheckExact(container)) {
    return false;
  }
  if (nb::len(value) != node.children.size()) return false;
  for (std::size_t i = 0; i < node.children.size(); ++i) {
    PyObject* child = is_dict ? PyDict_GetItem(container, node.keys[i].ptr())
                              : PySequence_Fast_GET_ITEM(container, static_cast<Py_ssize_t>(i));
    if (child == nullptr || !match(node.children[i], child, found)) return false;
  }
  return true;
}

bool Pattern::match_leaf(const Node& node, nb::handle value, Match& found) const {
  if (value.type().is(ndarray_)) {
    if (!nb::getattr(value, dtype_name_).is(node.dtype)) return false;
    found.owners.push_back(nb::borrow(value));  // its container may change during the copy
    found.arrays.push_back(view_of(value, 0));
    return true;
  }
  Number& number = found.numbers.emplace_back();
  if (value.type().is(node.scalar_type) && node.code != 'V' && node.bytes <= number.size()) {
    std::memcpy(number.data(), scalar_data(value), node.bytes);
  } else if (!store_number(value, node.code, node.bytes, number)) {
    return false;
  }
  found.arrays.push_back({.data = number.data(), .dtype = {.bytes = node.bytes}});
  return true;
}

}  // namespace forebay::python
