{{- if .Values.jupyter.enabled }}
{{- $name := printf "%s-jupyter" .Release.Name }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" "" | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "daskmap.labels" . | nindent 4 }}
data:
  token: {{ .Values.jupyter.token | default $kept | default (randAlphaNum 48) | b64enc | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "daskmap.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: &labels
      {{- include "daskmap.labels" . | nindent 6 }}
      app.kubernetes.io/component: jupyter
  template:
    metadata:
      labels: *labels
    spec:
      {{- include "daskmap.pod" . | nindent 6 }}
      containers:
        - name: jupyter
          command: [jupyter, lab, --ip=0.0.0.0, --port=8888, --no-browser]
          ports:
            - {name: http, containerPort: 8888}
          resources: {{ toJson .Values.jupyter.resources }}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          {{- include "daskmap.container" . | nindent 10 }}
            - {name: JUPYTER_TOKEN, valueFrom: {secretKeyRef: {name: {{ $name }}, key: token}}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "daskmap.labels" . | nindent 4 }}
spec:
  type: ClusterIP
  selector:
    {{- include "daskmap.labels" . | nindent 4 }}
    app.kubernetes.io/component: jupyter
  ports:
    - {name: http, port: 8888, targetPort: http}
{{- end }}
