image:
  # Required. Build it from the project's Dockerfile and push it to your registry.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What `tensorgate serve` takes: [NAME=]SOURCE.
sources: [/models]
# A PersistentVolumeClaim to mount, read-only, at /models.
modelsClaim: ""
# A PersistentVolumeClaim for holds, rollbacks, labels and trials. With ReadWriteMany, all pods share them.
# Without one, each pod keeps its own through restarts of its container, and a new pod starts with none.
stateClaim: ""
# More flags, such as [--batching, "off"].
extraArgs: []
env: []
# For bucket credentials or HF_TOKEN: [{secretRef: {name: ...}}].
envFrom: []

# Existing Secrets. With no API key, whoever reaches the Service may infer.
# With no admin key, calls that change what is served are refused.
keys:
  api: {secret: "", key: key}
  admin: {secret: "", key: key}
# An existing Secret of type kubernetes.io/tls.
tlsSecret: ""

# How long a pod may take to download and load its models before it is restarted.
startupSeconds: 600
# After SIGTERM a pod accepts requests for unreadySeconds, while it is taken out of the Service.
# Accepted requests then get drainSeconds to finish.
unreadySeconds: 5
drainSeconds: 30

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Percent of the CPU request.
  cpuUtilization: 70
  # More entries for the autoscaler's `metrics`.
  extraMetrics: []

# The CPU limit also sets the server's thread budget.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 4Gi}
# The size of /tmp, which holds a copy of each loaded model.
scratchSize: 20Gi

service:
  type: ClusterIP
  port: 8000
  # Gives each pod's address in DNS, so that gRPC clients can balance their own calls.
  headless: false
  annotations: {}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}

serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraVolumes: []
extraVolumeMounts: []
