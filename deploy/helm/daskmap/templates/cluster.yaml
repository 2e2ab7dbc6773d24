{{- $worker := .Values.worker -}}
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "daskmap.labels" . | nindent 4 }}
spec:
  scheduler:
    spec:
      {{- include "daskmap.pod" . | nindent 6 }}
      containers:
        - name: scheduler
          command: [dask, scheduler, --protocol, {{ .Values.protocol }}, --port, "8786", --dashboard-address, ":8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          {{- include "daskmap.container" . | nindent 10 }}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: {{ .Release.Name | quote }}
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: {{ $worker.replicas }}
    spec:
      {{- include "daskmap.pod" . | nindent 6 }}
      {{- with $worker.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      containers:
        - name: worker
          {{- if $worker.gpus }}
          command: [dask, cuda, worker, --preload, daskmap.preload]
          {{- else }}
          command: [dask, worker, --nthreads, "{{ $worker.cpus }}", --memory-limit, "1.0"] # All of the Pod's.
          {{- end }}
          args:
            - --name=$(DASK_WORKER_NAME)
            - --host=$(POD_IP)
            - --protocol={{ .Values.protocol }}
            - --no-dashboard
            - --death-timeout=120
          resources:
            limits:
              cpu: "{{ $worker.cpus }}"
              memory: {{ $worker.memory | quote }}
              {{- if $worker.gpus }}
              nvidia.com/gpu: "{{ $worker.gpus }}"
              {{- end }}
              {{- with $worker.rdmaResource }}
              {{ quote . }}: "1"
              {{- end }}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          {{- include "daskmap.container" . | nindent 10 }}
            # A Pod's hostname is its own, not its node's.
            - {name: DASKMAP_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with $worker.rmmPoolSize }}
            - {name: DASK_DASKMAP__RMM_POOL_SIZE, value: {{ toString . | quote }}}
            {{- end }}
