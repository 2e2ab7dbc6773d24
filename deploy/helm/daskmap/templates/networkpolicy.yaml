{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "daskmap.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "daskmap.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "daskmap.labels" . | nindent 14 }}
        {{- range .Values.networkPolicy.allowFrom }}
        - {{ toJson . }}
        {{- end }}
    # The operator asks the scheduler to retire workers.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Values.networkPolicy.operatorNamespace | quote }}}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
      ports: [{port: 8786}, {port: 8787}]
{{- end }}
