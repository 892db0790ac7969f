#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <vector>

#include "forebay/array.hpp"

namespace forebay::python {

namespace nb = nanobind;

// Recognises the commonest samples without running any Python: tuples, lists and dicts of NumPy
// arrays and numbers that have just the right dtype. For small samples, that is most of a put.
class Pattern {
 public:
  // The arrays of one sample. Some point into this, so it must not move.
  struct Match {
    std::vector<ArrayView> arrays;
    std::vector<std::array<std::byte, 8>> numbers;
    std::vector<nb::object> owners;
  };

  // `spec` is a dtype, a tuple of specs, or a dict of them.
  explicit Pattern(nb::handle spec);

  // False for anything else, right or wrong, which Python then looks at. Shapes are not checked.
  [[nodiscard]] bool match(nb::handle sample, Match& found) const;

 private:
  struct Node {
    nb::object dtype;  // of a leaf
    nb::object scalar_type;
    char code = 0;  // its kind, as NumPy spells it
    std::size_t bytes = 0;
    std::vector<nb::object> keys;  // of a dict
    std::vector<Node> children;
  };

  Node compile(nb::handle spec);
  bool match(const Node& node, nb::handle value, Match& found) const;
  bool match_leaf(const Node& node, nb::handle value, Match& found) const;

  nb::object ndarray_;
  nb::str dtype_name_;
  std::size_t leaves_ = 0;
  Node root_;
};

}  // namespace forebay::python
