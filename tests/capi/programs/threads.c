/* Eight threads make 100,000 calls, each with numbers of its own. */
#include <pthread.h>

#include "harness.h"

enum { THREADS = 8, CALLS = 12500 };

typedef struct {
    int number, answered;
    pthread_t thread;
} Caller;

static void* call(void* argument) {
    Caller* caller = argument;
    const int64_t shape[] = {1, 2};
    float x[2];
    OVMS_InferenceRequest* request;
    OK(OVMS_InferenceRequestNew(&request, server(), "add_onnx", 0));
    OK(OVMS_InferenceRequestAddInput(request, "x", FP32, shape, 2));
    OK(OVMS_InferenceRequestInputSetData(request, "x", x, sizeof x, CPU, 0));
    for (int i = 0; i < CALLS; ++i) {
        x[0] = caller->number, x[1] = i;
        OVMS_InferenceResponse* response;
        OK(OVMS_Inference(server(), request, &response));
        Output y = output(response, 0);
        const float* sums = y.data;
        caller->answered += y.bytes == sizeof x && sums[0] == x[0] + 1 && sums[1] == x[1] + 1;
        OVMS_InferenceResponseDelete(response);
    }
    OVMS_InferenceRequestDelete(request);
    return NULL;
}

int main(int count, char** arguments) {
    EXPECT(count == 2);
    OK(start(arguments[1], new_settings()));
    Caller callers[THREADS] = {0};
    int answered = 0;
    for (int i = 0; i < THREADS; ++i) {
        callers[i].number = i;
        EXPECT(!pthread_create(&callers[i].thread, NULL, call, &callers[i]));
    }
    for (int i = 0; i < THREADS; ++i) {
        pthread_join(callers[i].thread, NULL);
        answered += callers[i].answered;
    }
    OVMS_ServerDelete(server());
    printf("%d right answers\n", answered);
}
