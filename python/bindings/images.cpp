#include "images.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>
#include <vector>

#include "arrays.hpp"
#include "gil.hpp"
#include "lane.hpp"
#include "loader.hpp"
#include "ops/image/jpeg.hpp"
#include "ops/image/markers.hpp"
#include "sources/image_gatherer.hpp"
#include "threaded.hpp"

namespace forebay::python {
namespace {

using namespace nb::literals;
using detail::ImageGatherer;

struct PyImageSet {
  nb::object owners;  // of the names, their bounds and the labels
  detail::ImageSet set;
};

struct PyImageGatherer {
  nb::object images;  // it outlives the threads
  Threaded<ImageGatherer> gatherer;
};

std::span<const std::uint8_t> bytes_in(const nb::bytes& bytes) {
  return {static_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
}

nb::bytes copy_of_file(const detail::ByteBuffer& file) {
  const auto bytes = file.bytes();
  PyObject* copy =
      PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  if (copy != nullptr) return nb::steal<nb::bytes>(copy);
  PyErr_Clear();
  throw detail::image_needs_memory();
}

// Of the tuple (width, height, orientation).
detail::ImageHeader image_header_of(const nb::tuple& header) {
  return {nb::cast<std::int64_t>(header[0]), nb::cast<std::int64_t>(header[1]),
          nb::cast<int>(header[2])};
}

// Of the tuple (header, reduction, RGB bytes), which must outlive the result.
detail::DecodedImage decoded_image_of(const nb::tuple& image) {
  return {image_header_of(nb::cast<nb::tuple>(image[0])), nb::cast<int>(image[1]),
          bytes_in(nb::cast<nb::bytes>(image[2]))};
}

// A fallback decode that cannot be passed on fails here, or its batch would never come.
template <class Next>
nb::object pass_on_fallback(PyImageGatherer& self, const Next& next) {
  while (const std::optional<ImageGatherer::FallbackDecode> fallback = next()) {
    try {
      return nb::make_tuple(fallback->number, fallback->key, copy_of_file(*fallback->file));
    } catch (const detail::BadImage& error) {
      const WithoutGil released;
      self.gatherer->fail_fallback(fallback->number, error);
    }
  }
  return nb::none();
}

// Raises it with the arguments (errno, problem).
void bind_bad_image(nb::module_& module) {
  PyObject* type = PyErr_NewException("forebay._native.BadImage", nullptr, nullptr);
  module.attr("BadImage") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& error, void* payload) {
        try {
          std::rethrow_exception(error);
        } catch (const detail::BadImage& problem) {
          PyErr_SetObject(static_cast<PyObject*>(payload),
                          nb::make_tuple(problem.code, problem.what()).ptr());
        }
      },
      type);
}

void make_image_set(PyImageSet* self, const nb::bytes& prefix, const nb::bytes& names,
                    const nb::object& bounds, const nb::object& labels, bool page_cache,
                    std::array<std::int64_t, 2> size, bool random_crop,
                    std::array<std::int64_t, 2> resize, std::array<double, 2> scale,
                    std::array<double, 2> ratio, bool random_flip, bool exif_rotate,
                    std::optional<std::array<std::array<float, 3>, 2>> gain_and_bias,
                    bool decodes_jpeg) {
  const ArrayView view = view_of(bounds, 0);
  detail::ImageFiles files{
      {prefix.c_str(), prefix.size()},
      {names.c_str(), names.size()},
      {static_cast<const std::int64_t*>(view.data), static_cast<std::size_t>(view.shape.at(0))},
      page_cache};
  detail::ImageOptions image_options{.crop_options = {size[0], size[1], random_crop, resize, scale,
                                                      ratio, random_flip, exif_rotate},
                                     .decodes_jpeg = decodes_jpeg};
  if (gain_and_bias) image_options.normalisation = {(*gain_and_bias)[0], (*gain_and_bias)[1]};
  new (self) PyImageSet{nb::make_tuple(names, bounds, labels),
                        {std::move(files), rows_of(labels), image_options}};
}

void bind_image_set(nb::module_& module) {
  nb::class_<PyImageSet>(module, "ImageSet")
      .def("__init__", make_image_set, "prefix"_a, "names"_a, "bounds"_a, "labels"_a,
           "page_cache"_a, "size"_a, "random_crop"_a, "resize"_a, "scale"_a, "ratio"_a,
           "random_flip"_a, "exif_rotate"_a, "gain_and_bias"_a.none(), "decodes_jpeg"_a)
      .def_prop_ro(
          "exif_rotate",
          [](const PyImageSet& self) { return self.set.image_options.crop_options.exif_rotate; })
      .def("from_file",
           [](const PyImageSet& self, std::int64_t index, std::uint64_t key,
              nb::handle target) -> nb::object {
             auto* to = static_cast<std::byte*>(destination_of(target));
             detail::ByteBuffer file;
             bool decoded = false;
             {
               const WithoutGil released;
               self.set.files.read(index, file);
               decoded =
                   detail::ImageDecoder(self.set.image_options).from_file(file.bytes(), key, to);
             }
             if (decoded) return nb::none();
             return copy_of_file(file);
           })
      .def(
          "from_pixels",
          [](const PyImageSet& self, const nb::tuple& image, std::uint64_t key, nb::handle target) {
            const detail::DecodedImage decoded = decoded_image_of(image);
            auto* to = static_cast<std::byte*>(destination_of(target));
            const WithoutGil released;
            detail::ImageDecoder(self.set.image_options).from_pixels(decoded, key, to);
          })
      .def("reduction",
           [](const PyImageSet& self, const nb::tuple& header, std::uint64_t key) {
             return choose_window(self.set.image_options.crop_options, image_header_of(header), key)
                 .reduction();
           })
      .def("decode_crops",
           [](const PyImageSet& self, const std::vector<std::int64_t>& indices, std::uint64_t key) {
             const WithoutGil released;
             detail::ImageDecoder decoder(self.set.image_options);
             detail::ByteBuffer file;
             for (const std::int64_t index : indices) {
               self.set.files.read(index, file);
               std::ignore = decoder.decode_crop(file.bytes(), key++);
             }
           });
}

void bind_image_gatherer(nb::module_& module) {
  nb::class_<PyImageGatherer>(module, "ImageGatherer")
      .def("__init__",
           [](PyImageGatherer* self, nb::handle lane, const nb::object& images, nb::handle sampler,
              std::size_t threads, bool skips, const std::vector<bool>& to_device) {
             auto gatherer = std::make_unique<ImageGatherer>(
                 lane_of(lane), nb::cast<PyImageSet&>(images).set, sampler_of(sampler),
                 ImageGatherer::Options{threads, skips, to_device.at(0), to_device.at(1)});
             new (self) PyImageGatherer{images, {lane_of(lane)->operation(), std::move(gatherer)}};
           })
      .def("help",
           [](PyImageGatherer& self) {
             const WithoutGil released;
             return self.gatherer->help();
           })
      .def("open_fallback",
           [](PyImageGatherer& self) {
             return pass_on_fallback(self, [&] { return self.gatherer->open_fallback(); });
           })
      .def("take_fallback",
           [](PyImageGatherer& self) {
             return pass_on_fallback(self, [&] {
               const WithoutGil released;
               return self.gatherer->take_fallback();
             });
           })
      .def("finish_fallback",
           [](PyImageGatherer& self, std::uint64_t number, const nb::tuple& image) {
             const detail::DecodedImage decoded = decoded_image_of(image);
             const WithoutGil released;
             self.gatherer->finish_fallback(number, decoded);
           })
      .def("fail_fallback",
           [](PyImageGatherer& self, std::uint64_t number, int code, const std::string& problem) {
             const WithoutGil released;
             self.gatherer->fail_fallback(number, detail::BadImage(problem, code));
           })
      .def("failures",
           [](PyImageGatherer& self, detail::Ticket ticket) {
             nb::list listed;
             for (const auto& [index, error] : self.gatherer->failures(ticket)) {
               listed.append(nb::make_tuple(index, error.code, error.what()));
             }
             return listed;
           })
      .def("stop", [](PyImageGatherer& self) {
        const WithoutGil released;
        self.gatherer->stop();
      });
}

}  // namespace

void bind_images(nb::module_& module) {
  module.attr("JPEG_LIBRARY") = nb::cast(detail::jpeg_library());
  module.def("is_lossless_jpeg",
             [](const nb::bytes& file) { return detail::outline_jpeg(bytes_in(file)).lossless; });
  bind_bad_image(module);
  bind_image_set(module);
  bind_image_gatherer(module);
}

}  // namespace forebay::python
