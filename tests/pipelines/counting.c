/* A custom node that keeps a ledger of its allocations, and misbehaves on request.
 * y = x + 1, and `spare` is an output that nobody links. x[0] chooses the fault. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <semaphore.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "custom_node_interface.h"

/* The layout that libraries compiled for OVMS have built in. */
#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
AT(CustomNodeTensor, data, 8);
AT(CustomNodeTensor, dataBytes, 16);
AT(CustomNodeTensor, dims, 24);
AT(CustomNodeTensor, dimsCount, 32);
AT(CustomNodeTensor, precision, 40);
AT(CustomNodeTensorInfo, dims, 8);
AT(CustomNodeTensorInfo, dimsCount, 16);
AT(CustomNodeTensorInfo, precision, 24);
AT(CustomNodeParam, value, 8);
_Static_assert(sizeof(struct CustomNodeTensor) == 48 && sizeof(struct CustomNodeTensorInfo) == 32, "sizes");

enum { FAIL = -1, NO_ARRAY = -2, NO_COUNT = -3, NO_NAME = -4, NO_PRECISION = -5, NO_DATA = -6, WRONG_SIZE = -7,
       WRONG_NAME = -8, NO_DIMS = -9, HUGE_RANK = -10, WRONG_TYPE = -11, EMPTY = -12, WAIT = -13 };

int allocated, released, wrongly_released, initialized, deinitialized, waiting;

static void* ledger[4096];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t gate;

__attribute__((constructor)) static void set_up(void) { sem_init(&gate, 0, 0); }
void open_gate(void) { sem_post(&gate); }

/* Lazy binding lets a library load although it refers to a symbol that is nowhere. */
void nowhere(void);
void never_called(void) { nowhere(); }

static void** entry_for(void* pointer) {
    for (size_t i = 0; i < sizeof ledger / sizeof *ledger; i++)
        if (ledger[i] == pointer) return &ledger[i];
    return NULL;
}

static void* allocate(const void* content, size_t size) {
    pthread_mutex_lock(&lock);
    void* pointer = *entry_for(NULL) = memcpy(malloc(size), content, size);
    allocated++;
    pthread_mutex_unlock(&lock);
    return pointer;
}

#ifndef WITHOUT_RELEASE
int release(void* pointer, void* context) {
    pthread_mutex_lock(&lock);
    void** entry = pointer && context ? entry_for(pointer) : NULL;
    if (entry) {
        memset(pointer, 0xff, 4); /* so that a use after the release shows */
        free(pointer);
        *entry = NULL;
        released++;
    } else {
        wrongly_released++;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}
#endif

static int asked(const char* fault, const struct CustomNodeParam* params, int count) {
    return count && !strcmp(params[0].key, "fault") && !strcmp(params[0].value, fault);
}

int initialize(void** context, const struct CustomNodeParam* params, int count) {
    if (*context || (!count && params) || asked("initialize", params, count)) return 3;
    *context = malloc(1);
    __atomic_add_fetch(&initialized, 1, __ATOMIC_SEQ_CST);
    return 0;
}

int deinitialize(void* context) {
    free(context);
    __atomic_add_fetch(&deinitialized, 1, __ATOMIC_SEQ_CST);
    return 0;
}

static struct CustomNodeTensorInfo described(const char* name, uint64_t any, int precision) {
    return (struct CustomNodeTensorInfo){name, allocate((uint64_t[]){any, 2}, 16), 2, precision};
}

int getInputsInfo(struct CustomNodeTensorInfo** info, int* n, const struct CustomNodeParam* params, int count,
                  void* context) {
    struct CustomNodeTensorInfo list[] = {described("x", 0, FP32)};
    *info = allocate(list, sizeof list);
    *n = 1;
    return 0;
}

int getOutputsInfo(struct CustomNodeTensorInfo** info, int* n, const struct CustomNodeParam* params, int count,
                   void* context) {
    if (asked("info", params, count)) return 4;
    int precision = asked("precision", params, count) ? UNSPECIFIED : FP32;
    struct CustomNodeTensorInfo list[] = {described("y", -1, precision), described("spare", 0, FP32)};
    *info = allocate(list, sizeof list);
    *n = 2;
    return 0;
}

int execute(const struct CustomNodeTensor* x, int inputs, struct CustomNodeTensor** outputs, int* n,
            const struct CustomNodeParam* params, int count, void* context) {
    if (inputs != 1 || strcmp(x->name, "x") || x->precision != FP32 || x->dimsCount != 2) return 6;
    int fault = *(float*)x->data;
    if (fault == FAIL) return 5;
    if (fault == WAIT) {
        __atomic_add_fetch(&waiting, 1, __ATOMIC_SEQ_CST);
        while (sem_wait(&gate)) {}
        __atomic_sub_fetch(&waiting, 1, __ATOMIC_SEQ_CST);
    }
    struct CustomNodeTensor list[] = {*x, *x}, *y = &list[1];
    *n = fault == NO_COUNT ? 0 : 2;
    if (fault == NO_ARRAY) return 0;
    for (int i = 0; i < *n; i++) {
        list[i].data = fault == NO_DATA || fault == EMPTY ? NULL : allocate(x->data, x->dataBytes);
        list[i].dims = fault == NO_DIMS ? NULL : allocate(x->dims, 16);
    }
    for (size_t i = 0; *n && y->data && i < y->dataBytes / sizeof(float); i++) ((float*)y->data)[i]++;
    list[0].name = "spare";
    y->name = fault == NO_NAME ? NULL : fault == WRONG_NAME ? "z" : "y";
    if (fault == NO_PRECISION) y->precision = UNSPECIFIED;
    if (fault == WRONG_TYPE) y->precision = I32;
    if (fault == WRONG_SIZE) y->dataBytes--;
    if (fault == HUGE_RANK) y->dimsCount = -1;
    if (fault == EMPTY) y->dims[0] = y->dataBytes = 0;
    *outputs = allocate(list, sizeof list);
    return 0;
}
