// The interpreter, and the one Python object that the library talks to: a `tensorgate.capi.server.Server`.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>
#include <vector>

#include "status.hpp"

namespace python {

// Starts the interpreter, unless that has been done. It is never finalized, which NumPy could not survive.
void load();
bool loaded();
void require_loaded();
// Has the server stopped at exit, before the destructors of the libraries that are loaded by now.
void stop_at_exit();

// Everything below needs one of these in scope.
class Gil {
public:
    Gil();
    ~Gil() { PyGILState_Release(state); }
    Gil(const Gil&) = delete;

private:
    PyGILState_STATE state;
};

struct Release {
    void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

extern PyObject* server;

// Throws the pending Python exception as a status.
[[noreturn]] void rethrow();
// Takes a new reference, or throws if there is none.
Object own(PyObject* result);

template <typename... Arguments>
Object call(const char* method, const char* format, Arguments... arguments) {
    return own(PyObject_CallMethod(server, method, format, arguments...));
}

template <typename... Targets>
void unpack(PyObject* tuple, const char* format, Targets... targets) {
    if (!PyArg_ParseTuple(tuple, format, targets...)) rethrow();
}

// A tuple of the new references that `convert` makes of `count` items.
template <typename Item, typename Convert>
Object tuple_of(const Item* items, size_t count, Convert convert) {
    Object tuple = own(PyTuple_New(count));
    for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.get(), i, convert(items[i]).release());
    return tuple;
}

// A vector of what `convert` makes of each item of a list or tuple.
template <typename Convert>
auto vector_of(PyObject* sequence, Convert convert) {
    std::vector<decltype(convert(sequence))> items;
    Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    items.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) items.push_back(convert(PySequence_Fast_GET_ITEM(sequence, i)));
    return items;
}

Object to_bytes(const std::string& text);
std::string from_bytes(PyObject* bytes);
std::vector<int64_t> from_integers(PyObject* sequence);

}  // namespace python
