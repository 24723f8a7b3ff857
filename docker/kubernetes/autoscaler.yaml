# It needs an adapter that serves Prometheus's series as external metrics: see docs/kubernetes.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-omni-dit
  labels: { app: triton-omni, component: dit }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: triton-omni-dit }
  minReplicas: 2
  maxReplicas: 8 # at most half of the front's --max-image-requests, which caps the backlog
  metrics:
    - type: External
      external:
        metric:
          name: triton_omni_requests_waiting
          selector:
            # A DiT server counts every front's jobs. A front sees only its own.
            matchLabels: { stage: dit, component: dit }
        # One job that waits for each that runs.
        target: { type: AverageValue, averageValue: "1" }
  # A replica takes minutes to load, and the backlog stays until it has.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:
        - { type: Pods, value: 2, periodSeconds: 180 }
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
