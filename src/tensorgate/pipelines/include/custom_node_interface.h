/* The interface between Tensorgate and a custom pipeline node. It is binary compatible with the header of
 * the same name in OpenVINO Model Server, so a library built against either works with both.
 *
 * A library exports all six functions. Each returns 0 for success.
 *
 * Who owns what:
 *   - Inputs and params belong to the server. Do not write to them, or keep pointers to them.
 *   - After a call that succeeds, the server hands back each array, `dims` and `data` that the call
 *     returned, through `release`, exactly once. After a call that fails it hands back nothing.
 *   - A `name` is never released, and must outlive the call. Use a literal.
 */
#ifndef TENSORGATE_CUSTOM_NODE_INTERFACE_H
#define TENSORGATE_CUSTOM_NODE_INTERFACE_H

#include <stdint.h>

typedef enum {
    UNSPECIFIED = 0,
    FP32 = 1,
    FP16 = 2,
    U8 = 3,
    I8 = 4,
    I16 = 5,
    U16 = 6,
    I32 = 7,
    FP64 = 8,
    I64 = 9
} CustomNodeTensorPrecision;

struct CustomNodeTensor {
    const char* name;
    uint8_t* data;      /* Row-major. Never a pointer into an input. */
    uint64_t dataBytes; /* The product of `dims`, times the size of an element. */
    uint64_t* dims;
    uint64_t dimsCount;
    CustomNodeTensorPrecision precision;
};

struct CustomNodeTensorInfo {
    const char* name;
    uint64_t* dims; /* 0 stands for any size. */
    uint64_t dimsCount;
    CustomNodeTensorPrecision precision;
};

/* One entry of the node's "params" in config.json. */
struct CustomNodeParam {
    const char* key;
    const char* value;
};

#ifdef __cplusplus
extern "C" {
#endif

/* Called for each node that uses the library, whenever its pipeline loads. `*context` starts as NULL. What
 * is stored there is passed to the other functions. */
int initialize(void** context, const struct CustomNodeParam* params, int paramsCount);

/* Called once for each `initialize` that succeeded, after the last use of its context. */
int deinitialize(void* context);

/* Describe the node's tensors: at least one input, and at least one output. */
int getInputsInfo(struct CustomNodeTensorInfo** info, int* infoCount,
                  const struct CustomNodeParam* params, int paramsCount, void* context);
int getOutputsInfo(struct CustomNodeTensorInfo** info, int* infoCount,
                   const struct CustomNodeParam* params, int paramsCount, void* context);

/* Called from several threads at once, with the same context. Find inputs and params by name, since their
 * order is not fixed, and check each input's dims. */
int execute(const struct CustomNodeTensor* inputs, int inputsCount,
            struct CustomNodeTensor** outputs, int* outputsCount,
            const struct CustomNodeParam* params, int paramsCount, void* context);

/* Free one pointer that `execute` or an info function returned. */
int release(void* pointer, void* context);

#ifdef __cplusplus
}
#endif

#endif
