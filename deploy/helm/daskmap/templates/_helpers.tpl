{{/* The operator copies these into selectors, which cannot change, so they carry no version. */}}
{{- define "daskmap.labels" -}}
app.kubernetes.io/name: daskmap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "daskmap.address" -}}
{{ .Values.protocol }}://{{ .Release.Name }}-scheduler.{{ .Release.Namespace }}.svc:8786
{{- end }}

{{/* What all Pods share. */}}
{{- define "daskmap.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: shm, emptyDir: {medium: Memory}}
  {{- if eq .Values.protocol "tls" }}
  - name: tls
    secret: {secretName: {{ required "protocol tls needs tlsSecret" .Values.tlsSecret | quote }}}
  {{- else if .Values.tlsSecret }}
  {{- fail "tlsSecret has no effect unless protocol is tls" }}
  {{- end }}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* What all containers share. It ends in the list of variables, to which each adds its own. */}}
{{- define "daskmap.container" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
volumeMounts:
  - {name: shm, mountPath: /dev/shm}
  {{- if eq .Values.protocol "tls" }}
  - {name: tls, mountPath: /etc/dask-tls, readOnly: true}
  {{- end }}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
env:
  # The operator's own value always says tcp://.
  - {name: DASK_SCHEDULER_ADDRESS, value: {{ include "daskmap.address" . | quote }}}
  {{- if eq .Values.protocol "tls" }}
  - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
  - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/dask-tls/ca.crt}
  {{- range list "SCHEDULER" "WORKER" "CLIENT" }}
  - {name: DASK_DISTRIBUTED__COMM__TLS__{{ . }}__CERT, value: /etc/dask-tls/tls.crt}
  - {name: DASK_DISTRIBUTED__COMM__TLS__{{ . }}__KEY, value: /etc/dask-tls/tls.key}
  {{- end }}
  {{- end }}
  {{- if and (eq .Values.protocol "ucx") (not .Values.worker.gpus) }}
  # Or UCXX spins on a core that kernels need.
  - {name: UCXPY_PROGRESS_MODE, value: thread}
  - {name: UCXPY_ENABLE_PYTHON_FUTURE, value: "1"}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
