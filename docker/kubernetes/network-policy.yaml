# Triton's ports and Mooncake's take no key. Whatever no rule below admits is refused.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton-omni-inner
  labels: { app: triton-omni }
spec:
  podSelector:
    matchLabels: { app: triton-omni }
  policyTypes: [Ingress]
  ingress:
    # Every port, as Mooncake's client picks its own.
    - from:
        - podSelector:
            matchLabels: { app: triton-omni }
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports:
        - port: 8002
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton-omni-clients
  labels: { app: triton-omni }
spec:
  podSelector:
    matchLabels: { app: triton-omni, component: front }
  policyTypes: [Ingress]
  ingress:
    # OpenAI's routes, which the API key protects.
    - ports:
        - port: 8080
    # Triton's ports, which listen only if the front is given --triton-host.
    - from:
        - podSelector:
            matchLabels: { triton-omni-client: "true" }
      ports:
        - port: 8000
        - port: 8001
