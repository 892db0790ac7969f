#include "tree_spec.hpp"

#include <cstddef>

namespace forebay::python {

TreeSpec::TreeSpec(nb::handle tree) {
  if (tree.is_none()) return;
  type_ = tree[0];
  const nb::object keys = tree[1];
  kind_ = keys.is_none() ? Kind::kSequence : Kind::kMapping;
  if (kind_ == Kind::kMapping) {
    for (const nb::handle key : keys) keys_.push_back(nb::borrow(key));
  }
  for (const nb::handle child : tree[2]) children_.emplace_back(child);
}

bool TreeSpec::flatten(nb::handle value, KeyOrder order, std::vector<nb::object>& leaves) const {
  if (kind_ == Kind::kLeaf) {
    leaves.push_back(nb::borrow(value));
    return true;
  }
  const bool fits = type_.is_none()
                        ? PyTuple_CheckExact(value.ptr()) || PyList_CheckExact(value.ptr())
                        : value.type().is(type_);
  if (!fits) return false;
  return kind_ == Kind::kMapping ? flatten_mapping(value, order, leaves)
                                 : flatten_sequence(value, order, leaves);
}

bool TreeSpec::flatten_sequence(nb::handle value, KeyOrder order,
                                std::vector<nb::object>& leaves) const {
  const nb::tuple items(value);  // a list could change under us
  if (items.size() != children_.size()) return false;
  for (std::size_t i = 0; i < children_.size(); ++i) {
    if (!children_[i].flatten(items[i], order, leaves)) return false;
  }
  return true;
}

bool TreeSpec::flatten_mapping(nb::handle value, KeyOrder order,
                               std::vector<nb::object>& leaves) const {
  if (nb::len(value) != keys_.size()) return false;
  if (order == KeyOrder::kSame) {
    std::size_t i = 0;
    for (const nb::handle key : value) {
      if (i == keys_.size() || !key.equal(keys_[i])) return false;
      ++i;
    }
  }
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    const auto child = nb::steal(PyObject_GetItem(value.ptr(), keys_[i].ptr()));
    if (!child.is_valid()) {
      if (PyErr_ExceptionMatches(PyExc_KeyError) == 0) throw nb::python_error();
      PyErr_Clear();
      return false;
    }
    if (!children_[i].flatten(child, order, leaves)) return false;
  }
  return true;
}

}  // namespace forebay::python
