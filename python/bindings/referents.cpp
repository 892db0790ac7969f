#include "referents.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>
#include <unordered_set>
#include <utility>
#include <vector>

namespace forebay::python {
namespace {

namespace nb = nanobind;

// Unlike isinstance, it runs no Python code, which a lazy proxy would answer by loading.
class TypeFilter {
 public:
  explicit TypeFilter(const nb::tuple& types) {
    for (const nb::handle type : types) {
      if (!type.is_type()) throw nb::type_error("only types can be searched for");
      types_.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
    }
  }

  bool matches(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    if (type == last_refused_) return false;
    const auto is_base = [type](PyTypeObject* base) { return PyType_IsSubtype(type, base) != 0; };
    if (std::ranges::any_of(types_, is_base)) return true;
    last_refused_ = type;
    return false;
  }

 private:
  std::vector<PyTypeObject*> types_;
  PyTypeObject* last_refused_ = nullptr;
};

// Goes breadth first through what the garbage collector would follow, tracked or not. It holds no
// references, so no Python object may be made or dropped until it has finished.
class ReferentSearch {
 public:
  ReferentSearch(const nb::tuple& types, const nb::list& barriers, std::size_t limit)
      : filter_(types), limit_(limit == 0 ? SIZE_MAX : limit) {
    for (const nb::handle barrier : barriers) seen_.insert(barrier.ptr());
  }

  std::vector<std::vector<nb::object>> paths_from(PyObject* root) {
    seen_.insert(root);
    nodes_.push_back({root, 0});
    for (std::size_t next = 0; next < std::min(nodes_.size(), limit_); ++next) expand(next, 0);
    std::vector<std::vector<nb::object>> paths;
    for (std::size_t at : found_) {
      auto& path = paths.emplace_back();
      for (; at != 0; at = nodes_[at].parent) path.push_back(nb::borrow(nodes_[at].object));
      path.push_back(nb::borrow(root));
      std::ranges::reverse(path);
    }
    return paths;
  }

 private:
  static constexpr int kMaxNesting = 16;
  static constexpr std::size_t kLimitPerFanOut = 16;  // so that no one container uses it all up

  struct Node {
    PyObject* object;
    std::size_t parent;
    bool expanded = false;
  };

  struct Visit {
    ReferentSearch& search;
    std::size_t parent;
    int nesting;
    std::size_t left;
  };

  void expand(std::size_t index, int nesting) {
    PyObject* object = nodes_[index].object;
    if (std::exchange(nodes_[index].expanded, true) || PyObject_IS_GC(object) == 0) return;
    Visit visit{*this, index, nesting, limit_ / kLimitPerFanOut};
    if (Py_TYPE(object)->tp_traverse(object, &on_referent, &visit) < 0) throw std::bad_alloc();
  }

  static int on_referent(PyObject* object, void* context) noexcept {
    auto& visit = *static_cast<Visit*>(context);
    try {
      visit.search.add(object, visit);
    } catch (const std::bad_alloc&) {
      return -1;
    }
    return --visit.left == 0 ? 1 : 0;
  }

  void add(PyObject* object, const Visit& visit) {
    const bool matches = filter_.matches(object);
    if (!matches && PyObject_IS_GC(object) == 0) return;
    if (Py_REFCNT(object) > 1 && !seen_.insert(object).second) return;
    if (matches) found_.push_back(nodes_.size());
    nodes_.push_back({object, visit.parent});
    // A dict counts as no step, or the order would depend on whether an object's attributes have
    // been moved into one yet.
    if (PyDict_CheckExact(object) && visit.nesting < kMaxNesting && nodes_.size() < limit_) {
      expand(nodes_.size() - 1, visit.nesting + 1);
    }
  }

  TypeFilter filter_;
  std::size_t limit_;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_set<PyObject*> seen_{&arena_};
  std::vector<Node> nodes_;
  std::vector<std::size_t> found_;
};

nb::list paths_to_instances(nb::handle root, const nb::tuple& types, const nb::list& barriers,
                            std::size_t limit) {
  nb::list paths;
  for (const auto& objects : ReferentSearch(types, barriers, limit).paths_from(root.ptr())) {
    nb::list path;
    for (const nb::object& object : objects) path.append(object);
    paths.append(path);
  }
  return paths;
}

nb::list instances_among(const nb::list& objects, const nb::tuple& types) {
  TypeFilter filter(types);
  nb::list found;
  for (const nb::handle object : objects) {
    if (filter.matches(object.ptr())) found.append(object);
  }
  return found;
}

}  // namespace

void bind_referents(nb::module_& module) {
  module.def("paths_to_instances", &paths_to_instances);
  module.def("instances_among", &instances_among);
}

}  // namespace forebay::python
