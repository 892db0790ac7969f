#include "sample_reader.hpp"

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

SampleReader::SampleReader(nb::handle tree, const nb::list& dtypes)
    : ndarray_(nb::module_::import_("numpy").attr("ndarray")),
      dtype_name_(nb::steal<nb::str>(PyUnicode_InternFromString("dtype"))),
      tree_(tree) {
  for (const nb::handle dtype : dtypes) {
    columns_.push_back({nb::borrow(dtype), dtype.attr("type"), *nb::str(dtype.attr("kind")).c_str(),
                        nb::cast<std::size_t>(dtype.attr("itemsize"))});
  }
}

bool SampleReader::read(nb::handle value, Sample& sample) const {
  sample.arrays.reserve(columns_.size());
  sample.numbers.reserve(columns_.size());
  sample.leaves.reserve(columns_.size());
  if (!tree_.flatten(value, TreeSpec::KeyOrder::kAny, sample.leaves)) return false;
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    if (!read_leaf(columns_[i], sample.leaves.at(i), sample)) return false;
  }
  return true;
}

bool SampleReader::read_leaf(const Column& column, nb::handle value, Sample& sample) const {
  if (value.type().is(ndarray_)) {
    if (!nb::getattr(value, dtype_name_).is(column.dtype)) return false;
    sample.arrays.push_back(view_of(value, 0));
    return true;
  }
  Number& number = sample.numbers.emplace_back();
  if (value.type().is(column.scalar_type) && column.code != 'V' && column.bytes <= number.size()) {
    std::memcpy(number.data(), scalar_data(value), column.bytes);
  } else if (!store_number(value, column.code, column.bytes, number)) {
    return false;
  }
  sample.arrays.push_back({.data = number.data(), .dtype = {.bytes = column.bytes}});
  return true;
}

}  // namespace forebay::python
