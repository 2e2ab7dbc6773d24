# Built from deploy/Dockerfile, and pushed to where your nodes can pull it.
image: daskmap:cuda13
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# ucx, tcp or tls. Only tls encrypts, and checks who connects.
protocol: ucx
# For tls: the name of a Secret with ca.crt, tls.crt and tls.key.
tlsSecret: ""

# For every container. Programs that read or write files need one file system in all of them.
env: []
volumes: []
volumeMounts: []

scheduler:
  resources:
    requests: {cpu: "1", memory: 2Gi}

worker:
  # You can raise it on a running cluster. For any other change, uninstall and install again: the operator ignores most
  # changes, and can retire workers only if they use plain TCP and each Pod has one.
  # Pods on one machine count as one node, since they take DASKMAP_NODE from spec.nodeName.
  replicas: 2
  # Of each Pod, which runs a worker for each. Tiles take NVLink only inside a Pod, so give it a whole node's.
  # With 0, each Pod runs one CPU worker.
  gpus: 1
  # Of each Pod. Plans stay within this host memory too.
  cpus: 4
  memory: 32Gi
  # The size with which RMM's pool starts, as a share of the GPU or in bytes. By default it is 0.9, and plans use 0.8.
  rmmPoolSize: ""
  # The resource of an RDMA device plugin, such as rdma/ib.
  rdmaResource: ""
  # Such as nvidia, where that is not the default runtime.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

jupyter:
  enabled: false
  # By default a random one, which upgrades keep.
  token: ""
  resources:
    requests: {cpu: "1", memory: 4Gi}

networkPolicy:
  enabled: true
  operatorNamespace: dask-operator
  # NetworkPolicy peers that may connect too. Each can run any code on the cluster.
  allowFrom: []
