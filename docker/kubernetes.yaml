# One run, trained by two workers with one GPU each:
#
#   kubectl apply -f docker/kubernetes.yaml
#
# Before that, put your own image below, and create the claim `mtlcc-data` (ReadWriteMany) with a dataset in `dataset/`.
# For more workers, raise `completions` and `parallelism`, and add their addresses to TF_CONFIG.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mtlcc-train
data:
  train.toml: |
    recipe = "default"
    seed = 0
---
# Gives each worker the name mtlcc-train-<index>.mtlcc-train.
apiVersion: v1
kind: Service
metadata:
  name: mtlcc-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: mtlcc-train
  ports:
    - {name: tensorflow, port: 2222}
---
# A TensorFlow worker executes any graph that it receives, so only its peers can connect to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mtlcc-train
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mtlcc-train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mtlcc-train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mtlcc-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one worker fails, the others fail too. All are replaced, and resume from the last checkpoint.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore # Preempted or evicted.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # Stopped by SIGTERM, with a checkpoint.
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob # An invalid option, or a missing dataset.
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mtlcc-train}
    spec:
      subdomain: mtlcc-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: registry.example.org/mtlcc-keras:gpu
          args: [train, /data/dataset, --config, /config/train.toml, --require-gpu, --out, /data/run]
          env:
            - name: WORKER_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["mtlcc-train-0.mtlcc-train:2222", "mtlcc-train-1.mtlcc-train:2222"]},
                "task": {"type": "worker", "index": $(WORKER_INDEX)}}
          ports:
            - {name: tensorflow, containerPort: 2222}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: mtlcc-data}}
        - {name: config, configMap: {name: mtlcc-train}}
        - {name: tmp, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
