// A request is plain data. Python sees it only when an inference begins.
#pragma once

#include <optional>
#include <set>

#include "status.hpp"

struct Buffer {
    const void* data;
    size_t bytes;
    int memory;  // an OVMS_BufferType, if the caller is right
    uint32_t device;
};

struct Tensor {
    std::string name;
    int type;  // likewise an OVMS_DataType
    std::vector<int64_t> shape;
    std::optional<Buffer> buffer;
};

struct Tensors {
    const char* role;
    std::vector<Tensor> all;
};

struct Callback {
    OVMS_InferenceRequestCompletionCallback_t function;
    void* context;

    void operator()(OVMS_InferenceResponse* response) const { function(response, response ? 0 : 1, context); }
};

struct OVMS_InferenceRequest_ {
    std::string name;
    long long version;
    Tensors inputs{"input", {}}, outputs{"output", {}};
    std::set<std::string> parameters{};  // their values affect nothing
    Callback callback{};
};
