apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tensorgate.name" . }}
  labels: {{- include "tensorgate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tensorgate.selector" . | nindent 6 }}
