#include "look_up.hpp"

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "arrays.hpp"
#include "loader.hpp"

namespace forebay::python {
namespace {

using Found = std::span<std::int64_t>;

bool wrap_indices(detail::RowIds indices, std::int64_t length, Found found) {
  bool valid = true;
  for (std::size_t i = 0; i < found.size(); ++i) {
    found[i] = indices[i] + (indices[i] < 0 ? length : 0);
    valid &= static_cast<std::uint64_t>(found[i]) < static_cast<std::uint64_t>(length);
  }
  return valid;
}

bool read_integer(PyObject* item, std::int64_t& value) {
  if (PyLong_CheckExact(item) != 0) {
    int overflow = 0;
    value = PyLong_AsLongLongAndOverflow(item, &overflow);
    return overflow == 0;
  }
  if (std::string_view(Py_TYPE(item)->tp_name) != "numpy.int64") return false;
  std::memcpy(&value, scalar_data(item), sizeof value);
  return true;
}

bool look_up_items(PyObject* const* items, Found found) {
  // A shuffled list's numbers lie all over the heap, so their loads must overlap.
  constexpr std::size_t kAhead = 16;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (i + 2 * kAhead < found.size()) {
      __builtin_prefetch(static_cast<const void*>(items + found[i + 2 * kAhead]));
    }
    if (i + kAhead < found.size()) __builtin_prefetch(items[found[i + kAhead]]);
    if (!read_integer(items[found[i]], found[i])) return false;
  }
  return true;
}

template <class Integer>
void look_up_numbers(const ArrayView& table, Found found) {
  for (std::int64_t& each : found) {
    Integer number = 0;
    std::memcpy(&number, static_cast<const std::byte*>(table.data) + each * table.strides[0],
                sizeof number);
    each = number;
  }
}

}  // namespace

bool look_up(nb::handle table, nb::handle indices, nb::handle found) {
  const detail::RowIds ids = ids_of(indices);
  if (ids_of(found).size() != ids.size()) throw nb::value_error("the vectors differ in length");
  const Found to(static_cast<std::int64_t*>(destination_of(found)), ids.size());
  if (!wrap_indices(ids, static_cast<std::int64_t>(nb::len(table)), to)) return false;
  if (PyList_CheckExact(table.ptr()) != 0 || PyTuple_CheckExact(table.ptr()) != 0) {
    return look_up_items(PySequence_Fast_ITEMS(table.ptr()), to);
  }
  if (PyRange_Check(table.ptr()) != 0) {
    std::int64_t start = 0;
    std::int64_t stop = 0;  // only to know that no item overflows
    std::int64_t step = 0;
    const auto read = [&](const char* name, std::int64_t& value) {
      return read_integer(nb::getattr(table, name).ptr(), value);
    };
    if (!read("start", start) || !read("stop", stop) || !read("step", step)) return false;
    for (std::int64_t& each : to) each = start + each * step;
    return true;
  }
  const ArrayView view = view_of(table, 0);
  (view.dtype.bytes == 4 ? look_up_numbers<std::int32_t> : look_up_numbers<std::int64_t>)(view, to);
  return true;
}

}  // namespace forebay::python
