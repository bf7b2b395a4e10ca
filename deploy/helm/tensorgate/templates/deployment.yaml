{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tensorgate.name" . }}
  labels: {{- include "tensorgate.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  selector:
    matchLabels: {{- include "tensorgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorgate.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # The 5 s are for closing the models.
      terminationGracePeriodSeconds: {{ add .Values.unreadySeconds .Values.drainSeconds 5 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tensorgate
          image: "{{ required "set image.repository to an image built from the Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range .Values.sources }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --port=8000
            - --log-format=json
            - --unready-seconds={{ .Values.unreadySeconds }}
            - --drain-seconds={{ .Values.drainSeconds }}
            {{- range $role, $source := .Values.keys }}
            {{- if $source.secret }}
            - --{{ $role }}-key-file=/secrets/{{ $role }}/{{ $source.key }}
            {{- end }}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # Patient, because restarting a pod that is merely busy adds its load to the others.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: state, mountPath: /state}
            {{- if .Values.modelsClaim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- range $role, $source := .Values.keys }}
            {{- if $source.secret }}
            - {name: {{ $role }}-key, mountPath: /secrets/{{ $role }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: {{ quote .Values.scratchSize }}}
        - name: state
          {{- with .Values.stateClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.modelsClaim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- range $role, $source := .Values.keys }}
        {{- if $source.secret }}
        - name: {{ $role }}-key
          secret:
            secretName: {{ quote $source.secret }}
            items: [{key: {{ quote $source.key }}, path: {{ quote $source.key }}}]
            defaultMode: 0440
        {{- end }}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
