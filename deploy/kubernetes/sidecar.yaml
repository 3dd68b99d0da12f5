# Runs a daemon as a sidecar of one pod. This needs Kubernetes 1.34 and NVIDIA's DRA driver.
#
# Both containers use the same resource claim, so they get the same GPU. If each requested
# nvidia.com/gpu instead, they would get two different GPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: { deviceClassName: gpu.nvidia.com }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: memlease-sidecar
spec:
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      resourceClaims:
        - { name: gpu, resourceClaimTemplateName: one-gpu }
      initContainers:
        - name: memlease
          restartPolicy: Always # This makes the container a sidecar.
          image: memlease:0.2.0
          command:
            - memlease
            - serve
            - --cpu-capacity=8GiB
            - --pinned-capacity=6GiB
            - --swap-capacity=60GiB
          resources:
            claims: [{ name: gpu }]
            # The memory covers the cpu and pinned capacities, plus 2 GiB for the daemon.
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
          resources:
            claims: [{ name: gpu }]
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: runtime, mountPath: /run/memlease }
      volumes:
        - { name: runtime, emptyDir: {} }
        - { name: swap, emptyDir: { sizeLimit: 64Gi } }
