#include "status.hpp"

OVMS_Status out_of_memory{Code::INTERNAL_ERROR, "out of memory"};

void fail(Code code, std::string details) { throw OVMS_Status{code, std::move(details)}; }

OVMS_Status* OVMS_ApiVersion(uint32_t* major, uint32_t* minor) {
    return guarded([&] {
        NEED(major), NEED(minor);
        *major = OVMS_API_VERSION_MAJOR;
        *minor = OVMS_API_VERSION_MINOR;
    });
}

OVMS_Status* OVMS_StatusCode(OVMS_Status* status, uint32_t* code) {
    return guarded([&] {
        NEED(status), NEED(code);
        *code = static_cast<uint32_t>(status->code);
    });
}

OVMS_Status* OVMS_StatusDetails(OVMS_Status* status, const char** details) {
    return guarded([&] {
        NEED(status), NEED(details);
        *details = status->details.c_str();
    });
}

void OVMS_StatusDelete(OVMS_Status* status) {
    if (status != &out_of_memory) delete status;
}
