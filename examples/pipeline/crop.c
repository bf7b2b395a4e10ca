/* The `crop` of nodes.py as a custom node in C. README.md says how to build it. */
#include <stdlib.h>
#include <string.h>

#include "custom_node_interface.h"

enum { SIDE = 8, FULL_INK = 16 };
enum { OK, BAD_PARAMS, BAD_INPUTS, NO_MEMORY };

struct Settings {
    float threshold;
};

static uint64_t* copy_dims(const uint64_t* dims, size_t count) {
    uint64_t* copy = malloc(count * sizeof *copy);
    return copy ? memcpy(copy, dims, count * sizeof *copy) : NULL;
}

static const struct CustomNodeTensor* find(const struct CustomNodeTensor* tensors, int count, const char* name) {
    for (int i = 0; i < count; i++)
        if (strcmp(tensors[i].name, name) == 0) return &tensors[i];
    return NULL;
}

/* Whether a window outscores its neighbours. Of equals, the leftmost wins. */
static int is_peak(const float* scores, uint64_t count, uint64_t left, float threshold) {
    if (!(scores[left] > threshold)) return 0;
    for (uint64_t step = 1; step <= SIDE / 2; step++) {
        if (left >= step && scores[left - step] >= scores[left]) return 0;
        if (left + step < count && scores[left + step] > scores[left]) return 0;
    }
    return 1;
}

int initialize(void** context, const struct CustomNodeParam* params, int paramsCount) {
    if (paramsCount != 1 || strcmp(params[0].key, "threshold") != 0) return BAD_PARAMS;
    char* end;
    float threshold = strtof(params[0].value, &end);
    if (end == params[0].value || *end) return BAD_PARAMS;

    struct Settings* settings = malloc(sizeof *settings);
    if (!settings) return NO_MEMORY;
    settings->threshold = threshold;
    *context = settings;
    return OK;
}

int deinitialize(void* context) {
    free(context);
    return OK;
}

int getInputsInfo(struct CustomNodeTensorInfo** info, int* infoCount,
                  const struct CustomNodeParam* params, int paramsCount, void* context) {
    struct CustomNodeTensorInfo* list = malloc(2 * sizeof *list);
    uint64_t* image = copy_dims((uint64_t[]){1, SIDE, 0, 1}, 4);
    uint64_t* scores = copy_dims((uint64_t[]){1, 0}, 2);
    if (!list || !image || !scores) {
        free(list), free(image), free(scores); /* The server releases nothing after a failure. */
        return NO_MEMORY;
    }
    list[0] = (struct CustomNodeTensorInfo){"image", image, 4, FP32};
    list[1] = (struct CustomNodeTensorInfo){"scores", scores, 2, FP32};
    *info = list;
    *infoCount = 2;
    return OK;
}

int getOutputsInfo(struct CustomNodeTensorInfo** info, int* infoCount,
                   const struct CustomNodeParam* params, int paramsCount, void* context) {
    struct CustomNodeTensorInfo* list = malloc(sizeof *list);
    uint64_t* dims = copy_dims((uint64_t[]){0, 1, SIDE, SIDE}, 4);
    if (!list || !dims) {
        free(list), free(dims);
        return NO_MEMORY;
    }
    list[0] = (struct CustomNodeTensorInfo){"output", dims, 4, FP32};
    *info = list;
    *infoCount = 1;
    return OK;
}

int execute(const struct CustomNodeTensor* inputs, int inputsCount,
            struct CustomNodeTensor** outputs, int* outputsCount,
            const struct CustomNodeParam* params, int paramsCount, void* context) {
    const struct CustomNodeTensor* image = find(inputs, inputsCount, "image");
    const struct CustomNodeTensor* scored = find(inputs, inputsCount, "scores");
    if (!image || !scored || image->dimsCount != 4) return BAD_INPUTS;
    uint64_t width = image->dims[2], windows = scored->dataBytes / sizeof(float);
    if (image->dataBytes != SIDE * width * sizeof(float) || windows + SIDE - 1 != width) return BAD_INPUTS;

    const float* pixels = (const float*)image->data;
    const float* scores = (const float*)scored->data;
    float threshold = ((const struct Settings*)context)->threshold;
    uint64_t found = 0;
    for (uint64_t left = 0; left < windows; left++) found += is_peak(scores, windows, left, threshold);

    uint64_t size = found * SIDE * SIDE * sizeof(float);
    struct CustomNodeTensor* output = malloc(sizeof *output);
    uint64_t* dims = copy_dims((uint64_t[]){found, 1, SIDE, SIDE}, 4);
    float* crops = malloc(size ? size : 1);
    if (!output || !dims || !crops) {
        free(output), free(dims), free(crops);
        return NO_MEMORY;
    }
    float* next = crops;
    for (uint64_t left = 0; left < windows; left++) {
        if (!is_peak(scores, windows, left, threshold)) continue;
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++) *next++ = pixels[y * width + left + x] * FULL_INK / 255;
    }
    *output = (struct CustomNodeTensor){"output", (uint8_t*)crops, size, dims, 4, FP32};
    *outputs = output;
    *outputsCount = 1;
    return OK;
}

int release(void* pointer, void* context) {
    free(pointer);
    return OK;
}
