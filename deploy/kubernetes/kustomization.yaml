# Adapts daemonset.yaml to a GPU operator that uses NRI. Such an operator has no runtime class, so a
# container requests the GPUs with an annotation. The annotation works only in the operator's
# namespace, and in the namespaces that the toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpu-operator
resources: [daemonset.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: { name: memlease }
      spec:
        template:
          metadata:
            annotations: { nvidia.cdi.k8s.io/container.memlease: management.nvidia.com/gpu=all }
          spec: { runtimeClassName: null }
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: { name: memlease-client }
      spec:
        template:
          metadata:
            annotations: { nvidia.cdi.k8s.io/container.worker: management.nvidia.com/gpu=all }
          spec: { runtimeClassName: null }
