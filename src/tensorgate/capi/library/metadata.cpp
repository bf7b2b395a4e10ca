// What the server and its servables say about themselves.
#include <cstring>

#include "python.hpp"

struct OVMS_Metadata_ {
    std::string json;
    std::vector<std::pair<std::string, std::string>> fields;  // by JSON pointer
};

struct Port {
    std::string name;
    OVMS_DataType type;
    std::vector<int64_t> lows, highs;
};

struct OVMS_ServableMetadata_ {
    std::vector<Port> inputs, outputs;
};

namespace {

using Ports = std::vector<Port> OVMS_ServableMetadata::*;

void hand_over(const std::string& text, const char** copy, size_t* size) {
    *copy = std::strcpy(new char[text.size() + 1], text.c_str());
    *size = text.size();
}

Port to_port(PyObject* tuple) {
    const char* name;
    int type;
    PyObject *lows, *highs;
    python::unpack(tuple, "siOO", &name, &type, &lows, &highs);
    return {name, OVMS_DataType(type), python::from_integers(lows), python::from_integers(highs)};
}

OVMS_Status* count_ports(OVMS_ServableMetadata* metadata, Ports ports, uint32_t* count) {
    return guarded([&] {
        NEED(metadata), NEED(count);
        *count = (metadata->*ports).size();
    });
}

OVMS_Status* read_port(OVMS_ServableMetadata* metadata, Ports ports, uint32_t index, const char** name,
                       OVMS_DataType* type, size_t* rank, int64_t** lows, int64_t** highs) {
    return guarded([&] {
        NEED(metadata), NEED(name), NEED(type), NEED(rank), NEED(lows), NEED(highs);
        Port& port = tensor_at(metadata->*ports, index);
        *name = port.name.c_str();
        *type = port.type;
        *rank = port.lows.size();
        *lows = port.lows.data();
        *highs = port.highs.data();
    });
}

}  // namespace

OVMS_Status* OVMS_ServerMetadata(OVMS_Server* server, OVMS_Metadata** metadata) {
    return guarded([&] {
        NEED(server), NEED(metadata);
        python::load();
        python::Gil gil;
        python::Object described = python::call("server_metadata", nullptr);
        const char* json;
        PyObject* fields;
        python::unpack(described.get(), "sO", &json, &fields);
        auto to_field = [](PyObject* pair) {
            const char *pointer, *value;
            python::unpack(pair, "ss", &pointer, &value);
            return std::pair<std::string, std::string>(pointer, value);
        };
        *metadata = new OVMS_Metadata{json, python::vector_of(fields, to_field)};
    });
}

OVMS_Status* OVMS_ServerMetadataDelete(OVMS_Metadata* metadata) {
    return guarded([&] {
        NEED(metadata);
        delete metadata;
    });
}

OVMS_Status* OVMS_SerializeMetadataToString(OVMS_Metadata* metadata, const char** json, size_t* size) {
    return guarded([&] {
        NEED(metadata), NEED(json), NEED(size);
        hand_over(metadata->json, json, size);
    });
}

OVMS_Status* OVMS_MetadataFieldByPointer(OVMS_Metadata* metadata, const char* pointer, const char** value,
                                         size_t* size) {
    return guarded([&] {
        NEED(metadata), NEED(pointer), NEED(value), NEED(size);
        for (const auto& field : metadata->fields)
            if (field.first == pointer) return hand_over(field.second, value, size);
        fail(Code::JSON_SERIALIZATION_ERROR, quote(pointer) + " points to no field of " + metadata->json);
    });
}

void OVMS_StringFree(const char* text) { delete[] text; }

OVMS_Status* OVMS_GetServableState(OVMS_Server* server, const char* name, int64_t version,
                                   OVMS_ServableState* state) {
    return guarded([&] {
        NEED(server), NEED(name), NEED(state);
        python::require_loaded();
        python::Gil gil;
        python::Object found = python::call("state", "yL", name, static_cast<long long>(version));
        *state = OVMS_ServableState(PyLong_AsLong(found.get()));
    });
}

OVMS_Status* OVMS_GetServableMetadata(OVMS_Server* server, const char* name, int64_t version,
                                      OVMS_ServableMetadata** metadata) {
    return guarded([&] {
        NEED(server), NEED(name), NEED(metadata);
        python::require_loaded();
        python::Gil gil;
        python::Object described = python::call("metadata", "yL", name, static_cast<long long>(version));
        PyObject *inputs, *outputs;
        python::unpack(described.get(), "OO", &inputs, &outputs);
        *metadata = new OVMS_ServableMetadata{python::vector_of(inputs, to_port),
                                              python::vector_of(outputs, to_port)};
    });
}

void OVMS_ServableMetadataDelete(OVMS_ServableMetadata* metadata) { delete metadata; }

OVMS_Status* OVMS_ServableMetadataInputCount(OVMS_ServableMetadata* metadata, uint32_t* count) {
    return count_ports(metadata, &OVMS_ServableMetadata::inputs, count);
}

OVMS_Status* OVMS_ServableMetadataOutputCount(OVMS_ServableMetadata* metadata, uint32_t* count) {
    return count_ports(metadata, &OVMS_ServableMetadata::outputs, count);
}

OVMS_Status* OVMS_ServableMetadataInput(OVMS_ServableMetadata* metadata, uint32_t index, const char** name,
                                        OVMS_DataType* type, size_t* rank, int64_t** lows, int64_t** highs) {
    return read_port(metadata, &OVMS_ServableMetadata::inputs, index, name, type, rank, lows, highs);
}

OVMS_Status* OVMS_ServableMetadataOutput(OVMS_ServableMetadata* metadata, uint32_t index, const char** name,
                                         OVMS_DataType* type, size_t* rank, int64_t** lows, int64_t** highs) {
    return read_port(metadata, &OVMS_ServableMetadata::outputs, index, name, type, rank, lows, highs);
}

OVMS_Status* OVMS_ServableMetadataInfo(OVMS_ServableMetadata* metadata, const void** info) {
    return guarded([&] {
        NEED(metadata), NEED(info);
        fail(Code::NOT_IMPLEMENTED,
             "a model's runtime info is not available as an ov::AnyMap; read it from the model's metadata "
             "over REST or gRPC");
    });
}
