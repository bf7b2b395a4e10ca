# Replace the image with yours, built from the Dockerfile with EXTRAS=litert,tensorflow.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tensorgate
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  # With no autoSelect, it takes over from no installed runtime: an InferenceService asks for it by name.
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: openvino_ir, version: opset13}
    - {name: paddle, version: "2"}
    - {name: tensorflow, version: "2"}
    - {name: tflite, version: "2"}
  protocolVersions: [v1, v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/tensorgate:0.1.0
      args:
        - serve
        - "{{.Name}}=/mnt/models"
        - --host=0.0.0.0
        - --port=8080
        - --log-format=json
        # These fit within a pod's default 30 s to stop.
        - --unready-seconds=5
        - --drain-seconds=20
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: state, mountPath: /state}
  volumes:
    - {name: scratch, emptyDir: {}}
    # A ReadWriteMany claim in its place lets all pods share holds and rollbacks.
    - {name: state, emptyDir: {}}
