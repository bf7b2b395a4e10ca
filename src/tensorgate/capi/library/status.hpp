// Inside the library a failure is an exception. `guarded` turns it into a status at the edge.
#pragma once

#include <exception>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include "ovms.h"
#pragma GCC visibility pop

#include "generated.hpp"  // `Code` and a few constants, which build.py writes

struct OVMS_Status_ {
    Code code;
    std::string details;
};

[[noreturn]] void fail(Code code, std::string details);

// Stands in when there is no memory for a status, and is never freed.
extern OVMS_Status out_of_memory;

#define NEED(pointer) \
    ((pointer) ? void() : fail(Code::NONEXISTENT_PTR, "the argument '" #pointer "' is NULL"))

template <typename Work>
OVMS_Status* guarded(Work work) {
    try {
        try {
            work();
            return nullptr;
        } catch (OVMS_Status& status) {
            return new OVMS_Status(std::move(status));
        }
    } catch (const std::exception&) {  // the standard library throws here only for want of memory or threads
        return &out_of_memory;
    }
}

inline std::string quote(const std::string& name) { return "'" + name + "'"; }

template <typename Item>
Item& tensor_at(std::vector<Item>& tensors, uint32_t index) {
    if (index < tensors.size()) return tensors[index];
    fail(Code::NONEXISTENT_TENSOR, "there is no tensor at index " + std::to_string(index) +
                                       "; the count is " + std::to_string(tensors.size()));
}
