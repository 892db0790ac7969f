#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <vector>

#include "forebay/array.hpp"
#include "tree_spec.hpp"

namespace forebay::python {

namespace nb = nanobind;

// Recognises the commonest samples without running any Python: tuples, lists and dicts of NumPy
// arrays and numbers that have just the right dtype. For small samples, that is most of a put.
class SampleReader {
 public:
  // The arrays of one sample. Some point into this, so it must not move.
  struct Sample {
    std::vector<ArrayView> arrays;
    std::vector<std::array<std::byte, 8>> numbers;
    std::vector<nb::object> leaves;  // held, since their containers may change during the copy
  };

  // `tree` is as for TreeSpec, with one of NumPy's `dtypes` for each leaf.
  SampleReader(nb::handle tree, const nb::list& dtypes);

  // False for anything else, right or wrong, which Python then looks at. Shapes are not checked.
  [[nodiscard]] bool read(nb::handle value, Sample& sample) const;

 private:
  struct Column {
    nb::object dtype;
    nb::object scalar_type;
    char code;  // its kind, as NumPy spells it
    std::size_t bytes;
  };

  bool read_leaf(const Column& column, nb::handle value, Sample& sample) const;

  nb::object ndarray_;
  nb::str dtype_name_;
  TreeSpec tree_;
  std::vector<Column> columns_;
};

}  // namespace forebay::python
