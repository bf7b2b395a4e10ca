// One crossing into Python for each inference. tensors.py describes the tuples that go each way.
#include <cstring>

#include "python.hpp"
#include "request.hpp"

struct Output {
    std::string name;
    OVMS_DataType type;
    std::vector<int64_t> shape;
    const void* data;  // the caller's buffer, or one of the two below
    size_t bytes;
    std::unique_ptr<char[]> numbers{};
    std::vector<std::string> strings{};
};

// It holds nothing of Python's, so reading and deleting it never wait for the interpreter.
struct OVMS_InferenceResponse_ {
    std::vector<Output> outputs;
};

namespace {

using python::Object;
using python::own;

// Strings are read only once their size agrees with their shape, which suggests that they are strings.
bool holds_strings(const Tensor& tensor) {
    size_t bytes = sizeof(std::string);
    for (int64_t size : tensor.shape)
        if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return false;
    return bytes == tensor.buffer->bytes && bytes <= MAX_STRINGS * sizeof(std::string);
}

// What cannot be used becomes None, and Python says why.
Object to_content(const Tensor& tensor, int access) {
    static char nothing;
    const Buffer& buffer = *tensor.buffer;
    if (buffer.memory == OVMS_BUFFERTYPE_CPU && (buffer.data || !buffer.bytes) &&
        buffer.bytes <= PY_SSIZE_T_MAX) {
        if (tensor.type != OVMS_DATATYPE_STRING) {
            char* data = buffer.data ? static_cast<char*>(const_cast<void*>(buffer.data)) : &nothing;
            return own(PyMemoryView_FromMemory(data, buffer.bytes, access));
        }
        auto strings = static_cast<const std::string*>(buffer.data);
        if (holds_strings(tensor))
            return python::tuple_of(strings, buffer.bytes / sizeof *strings, python::to_bytes);
    }
    return Object(Py_NewRef(Py_None));
}

Object to_tuples(const Tensors& tensors, int access) {
    return python::tuple_of(tensors.all.data(), tensors.all.size(), [&](const Tensor& tensor) {
        auto to_integer = [](int64_t size) { return own(PyLong_FromLongLong(size)); };
        Object shape = python::tuple_of(tensor.shape.data(), tensor.shape.size(), to_integer);
        const char* name = tensor.name.c_str();
        if (!tensor.buffer) return own(Py_BuildValue("yiOO", name, tensor.type, shape.get(), Py_None));
        const auto& [data, bytes, memory, device] = *tensor.buffer;
        return own(Py_BuildValue("yiO(OkiiI)", name, tensor.type, shape.get(),
                                 to_content(tensor, access).get(), bytes, data == nullptr, memory, device));
    });
}

Output to_output(PyObject* tuple) {
    const char* name;
    int type, is_callers;
    PyObject *shape, *content;
    python::unpack(tuple, "siOOp", &name, &type, &shape, &content, &is_callers);
    Output output{name, OVMS_DataType(type), python::from_integers(shape), nullptr, 0};
    if (type == OVMS_DATATYPE_STRING) {
        output.strings = python::vector_of(content, python::from_bytes);
        output.data = output.strings.data();
        output.bytes = output.strings.size() * sizeof(std::string);
        return output;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(content, &view, PyBUF_SIMPLE) != 0) python::rethrow();
    std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
    output.data = view.buf;
    output.bytes = view.len;
    if (!is_callers) {
        output.numbers.reset(new char[view.len]);
        output.data = std::memcpy(output.numbers.get(), view.buf, view.len);
    }
    return output;
}

OVMS_InferenceResponse* to_response(PyObject* outputs) {
    return new OVMS_InferenceResponse{python::vector_of(outputs, to_output)};
}

Object send(const char* method, const OVMS_InferenceRequest& request, PyObject* deliver = nullptr) {
    return python::call(method, deliver ? "yLOOO" : "yLOO", request.name.c_str(), request.version,
                        to_tuples(request.inputs, PyBUF_READ).get(),
                        to_tuples(request.outputs, PyBUF_WRITE).get(), deliver);
}

// Called from Python with the outputs, or None. `self` is the bytes of a Callback.
PyObject* deliver(PyObject* self, PyObject* outputs) {
    Callback callback;
    std::memcpy(&callback, PyBytes_AS_STRING(self), sizeof callback);
    OVMS_InferenceResponse* response = nullptr;
    if (outputs != Py_None) OVMS_StatusDelete(guarded([&] { response = to_response(outputs); }));
    PyThreadState* thread = PyEval_SaveThread();
    [&]() noexcept { callback(response); }();  // an exception cannot pass through the interpreter
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

}  // namespace

OVMS_Status* OVMS_Inference(OVMS_Server* server, OVMS_InferenceRequest* request,
                            OVMS_InferenceResponse** response) {
    if (OVMS_Status* status = guarded([&] { NEED(server), NEED(request), NEED(response); })) return status;
    OVMS_Status* status = guarded([&] {
        python::require_loaded();
        python::Gil gil;
        *response = to_response(send("infer", *request).get());
    });
    if (request->callback.function) request->callback(status ? nullptr : *response);
    return status;
}

OVMS_Status* OVMS_InferenceAsync(OVMS_Server* server, OVMS_InferenceRequest* request) {
    static PyMethodDef definition{"deliver", deliver, METH_O, nullptr};
    return guarded([&] {
        NEED(server), NEED(request);
        python::require_loaded();
        if (!request->callback.function)
            fail(Code::OV_INTERNAL_INFERENCE_ERROR,
                 "the request has no callback; call OVMS_InferenceRequestSetCompletionCallback");
        python::Gil gil;
        Object self = python::to_bytes({reinterpret_cast<const char*>(&request->callback), sizeof(Callback)});
        send("submit", *request, own(PyCFunction_New(&definition, self.get())).get());
    });
}

void OVMS_InferenceResponseDelete(OVMS_InferenceResponse* response) { delete response; }

OVMS_Status* OVMS_InferenceResponseOutputCount(OVMS_InferenceResponse* response, uint32_t* count) {
    return guarded([&] {
        NEED(response), NEED(count);
        *count = response->outputs.size();
    });
}

OVMS_Status* OVMS_InferenceResponseOutput(OVMS_InferenceResponse* response, uint32_t index, const char** name,
                                          OVMS_DataType* type, const int64_t** shape, size_t* rank,
                                          const void** data, size_t* bytes, OVMS_BufferType* memory,
                                          uint32_t* device) {
    return guarded([&] {
        NEED(response), NEED(name), NEED(type), NEED(shape), NEED(rank);
        NEED(data), NEED(bytes), NEED(memory), NEED(device);
        const Output& output = tensor_at(response->outputs, index);
        *name = output.name.c_str();
        *type = output.type;
        *shape = output.shape.data();
        *rank = output.shape.size();
        *data = output.data;
        *bytes = output.bytes;
        *memory = OVMS_BUFFERTYPE_CPU;
        *device = 0;
    });
}

OVMS_Status* OVMS_InferenceResponseParameterCount(OVMS_InferenceResponse* response, uint32_t* count) {
    return guarded([&] {
        NEED(response), NEED(count);
        *count = 0;
    });
}

OVMS_Status* OVMS_InferenceResponseParameter(OVMS_InferenceResponse* response, uint32_t, OVMS_DataType* type,
                                             const void** data) {
    return guarded([&] {
        NEED(response), NEED(type), NEED(data);
        fail(Code::NONEXISTENT_PARAMETER, "a response has no parameters");
    });
}
