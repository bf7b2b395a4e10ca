/* Classifies a handwritten digit inside this process, through the C API. */
#include <ovms.h>
#include <stdio.h>
#include <stdlib.h>

static const float IMAGE[8][8] = {
    {0, 0, 6, 14, 16, 16, 2, 0},
    {0, 5, 16, 13, 11, 16, 0, 0},
    {0, 0, 7, 2, 15, 12, 0, 0},
    {0, 0, 0, 7, 16, 13, 1, 0},
    {0, 0, 0, 0, 6, 15, 10, 0},
    {0, 0, 0, 0, 0, 15, 9, 0},
    {0, 0, 3, 11, 8, 16, 6, 0},
    {0, 0, 7, 16, 16, 8, 0, 0},
};

static void check(OVMS_Status* status) {
    if (!status) return;
    const char* details;
    OVMS_StatusDetails(status, &details);
    fprintf(stderr, "%s\n", details);
    OVMS_StatusDelete(status);
    exit(1);
}

static OVMS_Server* start(const char* config_path) {
    OVMS_Server* server;
    OVMS_ServerSettings* settings;
    OVMS_ModelsSettings* models;
    check(OVMS_ServerNew(&server));
    check(OVMS_ServerSettingsNew(&settings));
    check(OVMS_ServerSettingsSetLogLevel(settings, OVMS_LOG_WARNING));
    check(OVMS_ModelsSettingsNew(&models));
    check(OVMS_ModelsSettingsSetConfigPath(models, config_path));
    check(OVMS_ServerStartFromConfigurationFile(server, settings, models));
    OVMS_ModelsSettingsDelete(models);
    OVMS_ServerSettingsDelete(settings);
    return server;
}

int main(int count, char** arguments) {
    if (count != 2) {
        fprintf(stderr, "usage: %s CONFIG.json\n", arguments[0]);
        return 2;
    }
    OVMS_Server* server = start(arguments[1]);

    const int64_t image_shape[] = {1, 8, 8}, scores_shape[] = {1, 10};
    float scores[10];
    OVMS_InferenceRequest* request;
    check(OVMS_InferenceRequestNew(&request, server, "digits", 0));
    check(OVMS_InferenceRequestAddInput(request, "image", OVMS_DATATYPE_FP32, image_shape, 3));
    check(OVMS_InferenceRequestInputSetData(request, "image", IMAGE, sizeof IMAGE, OVMS_BUFFERTYPE_CPU, 0));
    check(OVMS_InferenceRequestAddOutput(request, "probabilities", OVMS_DATATYPE_FP32, scores_shape, 2));
    check(OVMS_InferenceRequestOutputSetData(request, "probabilities", scores, sizeof scores,
                                             OVMS_BUFFERTYPE_CPU, 0));

    OVMS_InferenceResponse* response;
    check(OVMS_Inference(server, request, &response));
    int best = 0;
    for (int digit = 1; digit < 10; ++digit)
        if (scores[digit] > scores[best]) best = digit;
    printf("This is a %d, with probability %.3f.\n", best, scores[best]);

    OVMS_InferenceResponseDelete(response);
    OVMS_InferenceRequestDelete(request);
    OVMS_ServerDelete(server);
    return 0;
}
