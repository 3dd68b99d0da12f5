# Runs one daemon on each GPU node, and a job that uses the daemon. Both need hostPath volumes,
# which the baseline Pod Security level forbids.
#
# Neither pod requests nvidia.com/gpu, because that would reserve a GPU for a single container.
# Instead, both see all of the node's GPUs, and memlease's quotas divide the memory. Do not schedule
# other GPU pods on these nodes.
#
# If the GPU operator uses NRI, apply this file through kustomization.yaml.
apiVersion: v1
kind: ResourceQuota # Outside kube-system, GKE admits a critical pod only if it has a quota.
metadata:
  name: memlease
spec:
  hard: { pods: "100000" } # The number is large so that it never acts as a limit.
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memlease
spec:
  # Replacing the pod stops the daemon, which must then save its buffers within the grace period.
  # With OnDelete, you choose when this happens on each node.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: memlease }
  template:
    metadata:
      labels: { app.kubernetes.io/name: memlease }
    spec:
      runtimeClassName: nvidia
      nodeSelector: { nvidia.com/gpu.present: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: directories # The kubelet creates the directories with root as their owner.
          image: memlease:0.2.0
          command: [chown, "10001:10001", /run/memlease, /var/lib/memlease]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: runtime, mountPath: /run/memlease }
            - { name: swap, mountPath: /var/lib/memlease }
      containers:
        - name: memlease
          image: memlease:0.2.0
          command:
            - memlease
            - serve
            - --group=10001
            - --cpu-capacity=8GiB
            - --pinned-capacity=6GiB
            - --metrics=0.0.0.0:9477
            - --log-format=json
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
          ports:
            - { name: metrics, containerPort: 9477 }
          resources:
            # The memory covers the two capacities, plus 2 GiB for the daemon.
            requests: { cpu: 500m, memory: 16Gi }
            limits: { memory: 16Gi }
          startupProbe:
            exec: { command: [memlease, health] }
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 90
          # This probe is slower than the supervisor's watchdog, so that the supervisor restarts a
          # hung daemon first. A restart by the supervisor keeps the buffers.
          livenessProbe:
            exec: { command: [memlease, health] }
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: runtime, mountPath: /run/memlease }
            - { name: swap, mountPath: /var/lib/memlease }
      volumes:
        - { name: runtime, hostPath: { path: /run/memlease, type: DirectoryOrCreate } }
        - { name: swap, hostPath: { path: /var/lib/memlease, type: DirectoryOrCreate } }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: memlease-client
spec:
  template:
    spec:
      restartPolicy: Never
      runtimeClassName: nvidia
      nodeSelector: { nvidia.com/gpu.present: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      securityContext:
        runAsUser: 20001 # This uid is the job's tenant.
        runAsGroup: 20001
        supplementalGroups: [10001]
      containers:
        # Replace this image with your own, which must have memlease installed.
        - name: worker
          image: memlease:0.2.0
          command:
            - python
            - -c
            - import memlease as ml; print(bytes(ml.get_or_create("hello", lambda:b"world")))
          env:
            - { name: MEMLEASE_ADDRESS, value: /run/memlease }
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
          resources:
            limits: { memory: 8Gi }
          volumeMounts:
            - { name: runtime, mountPath: /run/memlease }
      volumes:
        - { name: runtime, hostPath: { path: /run/memlease, type: Directory } }
