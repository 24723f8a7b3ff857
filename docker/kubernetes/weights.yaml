# Hugging Face's cache. The first pod downloads 29 GB into it, and the others wait for that one.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: triton-omni-weights
  labels: { app: triton-omni }
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 60Gi # with room for the export that TensorRT-LLM runs
