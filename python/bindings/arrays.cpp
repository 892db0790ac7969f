#include "arrays.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <array>
#include <optional>
#include <string>

#include "core/bus_errors.hpp"
#include "core/layout.hpp"
#include "gil.hpp"
#include "ops/narrow.hpp"
#include "pipeline/runtime.hpp"

namespace forebay::python {
namespace {

// No format is asked for, so NumPy exports every dtype.
class Buffer {
 public:
  Buffer(nb::handle exporter, int flags) {
    if (PyObject_GetBuffer(exporter.ptr(), &buffer_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&buffer_); }

  const Py_buffer* operator->() const { return &buffer_; }

 private:
  Py_buffer buffer_{};
};

Shape integers(nb::handle tuple, std::int64_t scale) {
  Shape values;
  values.reserve(nb::len(tuple));
  for (const nb::handle value : nb::borrow<nb::tuple>(tuple)) {
    values.push_back(nb::cast<std::int64_t>(value) * scale);
  }
  return values;
}

int export_memory(PyObject* self, Py_buffer* buffer, int flags) {
  const Memory& memory = *nb::inst_ptr<Memory>(self);
  return PyBuffer_FillInfo(buffer, self, memory.data, static_cast<Py_ssize_t>(memory.bytes),
                           memory.read_only ? 1 : 0, flags);
}

Memory pooled_memory(const std::string& operation, std::size_t bytes) {
  auto block = detail::Runtime::get().blocks().acquire(operation, bytes, detail::Bound::kHost);
  return {block, block->data(), bytes};
}

// `kind` is NumPy's letter for the array's numbers.
std::optional<std::size_t> narrow_array(nb::handle array, char kind, nb::handle target) {
  using enum DType::Kind;
  const Buffer from(array, PyBUF_CONTIG_RO);
  auto* to = static_cast<std::byte*>(destination_of(target));
  const auto bytes = static_cast<std::size_t>(from->len);
  const WithoutGil released(bytes >= detail::kBigLeafBytes);
  return detail::narrow(kind == 'i' ? kInt : (kind == 'u' ? kUInt : kFloat),
                        static_cast<const std::byte*>(from->buf), to, bytes / 8,
                        detail::Runtime::get().threads());
}

}  // namespace

ArrayView view_of(nb::handle array, std::size_t swap_unit) {
  ArrayView view;
  if (nb::isinstance<nb::tuple>(array)) {
    const auto parts = nb::borrow<nb::tuple>(array);
    const auto item = nb::cast<std::int64_t>(parts[4]);
    view.data = reinterpret_cast<const void*>(nb::cast<std::uintptr_t>(parts[1]));
    view.shape = integers(parts[2], 1);
    view.strides = integers(parts[3], item);
    view.dtype.bytes = static_cast<std::size_t>(item);
  } else {
    const Buffer buffer(array, PyBUF_STRIDES);
    view.data = buffer->buf;
    view.shape.assign(buffer->shape, buffer->shape + buffer->ndim);
    view.strides.assign(buffer->strides, buffer->strides + buffer->ndim);
    view.dtype.bytes = static_cast<std::size_t>(buffer->itemsize);
  }
  view.byte_swapped = swap_unit != 0;
  view.dtype = opaque_dtype(view.dtype.bytes, swap_unit);
  return view;
}

DType opaque_dtype(std::size_t item, std::size_t swap_unit) {
  return {swap_unit == 0 || swap_unit == item ? DType::Kind::kOpaque : DType::Kind::kComplex, item};
}

const void* scalar_data(nb::handle scalar) { return Buffer(scalar, PyBUF_SIMPLE)->buf; }

void* destination_of(nb::handle target) {
  if (target.is_none()) return nullptr;
  if (nb::isinstance<nb::int_>(target)) {
    return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(target));
  }
  return Buffer(target, PyBUF_CONTIG)->buf;
}

void bind_memory(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_memory)}, {0, nullptr}}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots.data()))
      .def_rw("read_only", &Memory::read_only);
  module.def("pooled_memory", &pooled_memory);
  module.def("catch_bus_errors", &detail::catch_bus_errors);
  module.def("narrow", &narrow_array, nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace forebay::python
