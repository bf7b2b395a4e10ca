// The part of Triton's backend API that our C backends use. The PyTriton wheel has no headers.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct Error Error;
typedef struct Model Model;
typedef struct Instance Instance;
typedef struct Request Request;
typedef struct Response Response;
typedef struct Input Input;
typedef struct Output Output;

enum { MEMORY_CPU = 0, RESPONSE_FINAL = 1, RELEASE_ALL = 1, TYPE_INT64 = 9, TYPE_FP32 = 11 };

Error *TRITONBACKEND_ModelRepository(Model *, int *kind, const char **folder);
Error *TRITONBACKEND_ModelInstanceModel(Instance *, Model **);
Error *TRITONBACKEND_ModelInstanceState(Instance *, void **);
Error *TRITONBACKEND_ModelInstanceSetState(Instance *, void *);
Error *TRITONBACKEND_RequestInput(Request *, const char *name, Input **);
Error *TRITONBACKEND_RequestRelease(Request *, uint32_t flags);
Error *TRITONBACKEND_InputProperties(Input *, const char **name, int *datatype, const int64_t **shape,
                                     uint32_t *rank, uint64_t *size, uint32_t *chunks);
Error *TRITONBACKEND_InputBuffer(Input *, uint32_t index, const void **chunk, uint64_t *size, int *memory,
                                 int64_t *device);
Error *TRITONBACKEND_ResponseNew(Response **, Request *);
Error *TRITONBACKEND_ResponseOutput(Response *, Output **, const char *name, int datatype,
                                    const int64_t *shape, uint32_t rank);
Error *TRITONBACKEND_ResponseSend(Response *, uint32_t flags, Error *);
Error *TRITONBACKEND_OutputBuffer(Output *, void **buffer, uint64_t size, int *memory, int64_t *device);
const char *TRITONSERVER_ErrorMessage(Error *);
void TRITONSERVER_ErrorDelete(Error *);

#define TRY(call)                \
  do {                           \
    Error *failure = (call);     \
    if (failure) return failure; \
  } while (0)

// An input arrives in chunks, which may end in the middle of a float.
static Error *gather(Input *input, uint32_t chunks, char *destination) {
  for (uint32_t index = 0; index < chunks; index++) {
    const void *chunk;
    uint64_t size;
    int memory = MEMORY_CPU;
    int64_t device = 0;
    TRY(TRITONBACKEND_InputBuffer(input, index, &chunk, &size, &memory, &device));
    memcpy(destination, chunk, size);
    destination += size;
  }
  return NULL;
}

static void discard(Error *error) {
  if (error) TRITONSERVER_ErrorDelete(error);
}
