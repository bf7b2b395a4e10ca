#include "request.hpp"

namespace {

using Side = Tensors OVMS_InferenceRequest::*;
constexpr Side INPUTS = &OVMS_InferenceRequest::inputs, OUTPUTS = &OVMS_InferenceRequest::outputs;

std::string label(const Tensors& tensors, const char* name) { return tensors.role + (" " + quote(name)); }

std::vector<Tensor>::iterator find(Tensors& tensors, const char* name) {
    auto tensor = tensors.all.begin();
    while (tensor != tensors.all.end() && tensor->name != name) ++tensor;
    return tensor;
}

std::vector<Tensor>::iterator existing(Tensors& tensors, const char* name, Code if_missing) {
    auto tensor = find(tensors, name);
    if (tensor == tensors.all.end())
        fail(if_missing, label(tensors, name) + " has not been added to the request");
    return tensor;
}

OVMS_Status* add_tensor(OVMS_InferenceRequest* request, Side side, const char* name, int type,
                        const int64_t* shape, size_t rank) {
    return guarded([&] {
        NEED(request), NEED(name);
        if (rank) NEED(shape);
        Tensors& tensors = request->*side;
        if (rank > MAX_RANK)
            fail(Code::INVALID_NO_OF_SHAPE_DIMENSIONS, label(tensors, name) + " has " + std::to_string(rank) +
                                                           " dimensions; the limit is " +
                                                           std::to_string(MAX_RANK));
        if (side == OUTPUTS && type == OVMS_DATATYPE_STRING)
            fail(Code::NOT_IMPLEMENTED,
                 "strings cannot be written into a buffer; read them from the response");
        if (find(tensors, name) != tensors.all.end())
            fail(Code::DOUBLE_TENSOR_INSERT, label(tensors, name) + " has already been added");
        tensors.all.push_back({name, type, {shape, shape + rank}, std::nullopt});
    });
}

OVMS_Status* remove_tensor(OVMS_InferenceRequest* request, Side side, const char* name) {
    return guarded([&] {
        NEED(request), NEED(name);
        (request->*side).all.erase(existing(request->*side, name, Code::NONEXISTENT_TENSOR_FOR_REMOVAL));
    });
}

OVMS_Status* set_data(OVMS_InferenceRequest* request, Side side, const char* name, const Buffer& given) {
    return guarded([&] {
        NEED(request), NEED(name);
        auto& buffer = existing(request->*side, name, Code::NONEXISTENT_TENSOR_FOR_SET_BUFFER)->buffer;
        if (buffer)
            fail(Code::DOUBLE_BUFFER_SET, label(request->*side, name) + " has data; remove that first");
        buffer = given;
    });
}

OVMS_Status* remove_data(OVMS_InferenceRequest* request, Side side, const char* name) {
    return guarded([&] {
        NEED(request), NEED(name);
        auto& buffer = existing(request->*side, name, Code::NONEXISTENT_TENSOR_FOR_REMOVE_BUFFER)->buffer;
        if (!buffer) fail(Code::NONEXISTENT_BUFFER_FOR_REMOVAL, label(request->*side, name) + " has no data");
        buffer.reset();
    });
}

}  // namespace

OVMS_Status* OVMS_InferenceRequestNew(OVMS_InferenceRequest** request, OVMS_Server* server, const char* name,
                                      int64_t version) {
    return guarded([&] {
        NEED(request), NEED(server), NEED(name);
        *request = new OVMS_InferenceRequest{name, version};
    });
}

void OVMS_InferenceRequestDelete(OVMS_InferenceRequest* request) { delete request; }

OVMS_Status* OVMS_InferenceRequestAddInput(OVMS_InferenceRequest* request, const char* name,
                                           OVMS_DataType type, const int64_t* shape, size_t rank) {
    return add_tensor(request, INPUTS, name, type, shape, rank);
}

OVMS_Status* OVMS_InferenceRequestAddOutput(OVMS_InferenceRequest* request, const char* name,
                                            OVMS_DataType type, const int64_t* shape, size_t rank) {
    return add_tensor(request, OUTPUTS, name, type, shape, rank);
}

OVMS_Status* OVMS_InferenceRequestInputSetData(OVMS_InferenceRequest* request, const char* name,
                                               const void* data, size_t bytes, OVMS_BufferType memory,
                                               uint32_t device) {
    return set_data(request, INPUTS, name, {data, bytes, int(memory), device});
}

OVMS_Status* OVMS_InferenceRequestOutputSetData(OVMS_InferenceRequest* request, const char* name,
                                                const void* data, size_t bytes, OVMS_BufferType memory,
                                                uint32_t device) {
    return set_data(request, OUTPUTS, name, {data, bytes, int(memory), device});
}

OVMS_Status* OVMS_InferenceRequestInputRemoveData(OVMS_InferenceRequest* request, const char* name) {
    return remove_data(request, INPUTS, name);
}

OVMS_Status* OVMS_InferenceRequestOutputRemoveData(OVMS_InferenceRequest* request, const char* name) {
    return remove_data(request, OUTPUTS, name);
}

OVMS_Status* OVMS_InferenceRequestRemoveInput(OVMS_InferenceRequest* request, const char* name) {
    return remove_tensor(request, INPUTS, name);
}

OVMS_Status* OVMS_InferenceRequestRemoveOutput(OVMS_InferenceRequest* request, const char* name) {
    return remove_tensor(request, OUTPUTS, name);
}

OVMS_Status* OVMS_InferenceRequestAddParameter(OVMS_InferenceRequest* request, const char* name,
                                               OVMS_DataType, const void* data, size_t) {
    return guarded([&] {
        NEED(request), NEED(name), NEED(data);
        if (!request->parameters.insert(name).second)
            fail(Code::DOUBLE_PARAMETER_INSERT, "parameter " + quote(name) + " has already been added");
    });
}

OVMS_Status* OVMS_InferenceRequestRemoveParameter(OVMS_InferenceRequest* request, const char* name) {
    return guarded([&] {
        NEED(request), NEED(name);
        if (!request->parameters.erase(name))
            fail(Code::NONEXISTENT_PARAMETER,
                 "parameter " + quote(name) + " has not been added to the request");
    });
}

OVMS_Status* OVMS_InferenceRequestSetCompletionCallback(OVMS_InferenceRequest* request,
                                                        OVMS_InferenceRequestCompletionCallback_t callback,
                                                        void* context) {
    return guarded([&] {
        NEED(request), NEED(callback);
        request->callback = {callback, context};
    });
}
