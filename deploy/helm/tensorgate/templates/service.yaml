apiVersion: v1
kind: Service
metadata:
  name: {{ include "tensorgate.name" . }}
  labels: {{- include "tensorgate.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if .Values.service.headless }}
  {{- if or (ne .Values.service.type "ClusterIP") (ne (int .Values.service.port) 8000) }}
  {{- fail "a headless Service leads straight to the pods; leave service.type at ClusterIP and service.port at 8000" }}
  {{- end }}
  clusterIP: None
  {{- end }}
  selector: {{- include "tensorgate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
