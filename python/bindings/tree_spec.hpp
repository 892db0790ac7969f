#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace forebay::python {

namespace nb = nanobind;

// The containers of a sample, by which like samples are taken apart. Needs the GIL.
class TreeSpec {
 public:
  enum class KeyOrder { kAny, kSame };

  // `tree` is None for a leaf, or (type, keys, trees). A sequence has None for its keys, and with
  // None for its type may be a tuple or a list.
  explicit TreeSpec(nb::handle tree);

  // Appends the value's leaves. False, with perhaps some appended, if its containers differ.
  [[nodiscard]] bool flatten(nb::handle value, KeyOrder order,
                             std::vector<nb::object>& leaves) const;

 private:
  enum class Kind { kLeaf, kSequence, kMapping };

  bool flatten_sequence(nb::handle value, KeyOrder order, std::vector<nb::object>& leaves) const;
  bool flatten_mapping(nb::handle value, KeyOrder order, std::vector<nb::object>& leaves) const;

  Kind kind_ = Kind::kLeaf;
  nb::object type_;
  std::vector<nb::object> keys_;
  std::vector<TreeSpec> children_;
};

}  // namespace forebay::python
