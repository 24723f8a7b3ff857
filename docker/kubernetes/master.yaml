# Mooncake's master knows where entries lie, and holds none. A restart costs the span cache.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-omni-master
  labels: { app: triton-omni, component: master }
spec:
  replicas: 1
  strategy:
    type: Recreate # two masters would each know half of the entries
  selector:
    matchLabels: { app: triton-omni, component: master }
  template:
    metadata:
      labels: { app: triton-omni, component: master }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: master
          image: triton-omni:cpu
          args:
            - mooncake_master
            - --rpc_port=50051
            - --metrics_host=127.0.0.1
            - --put_start_discard_timeout_sec=30
            - --put_start_release_timeout_sec=90
          ports:
            - { name: rpc, containerPort: 50051 }
          readinessProbe:
            tcpSocket: { port: rpc }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: rpc }
            initialDelaySeconds: 10
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: triton-omni-master
  labels: { app: triton-omni, component: master }
spec:
  selector: { app: triton-omni, component: master }
  ports:
    - { name: rpc, port: 50051, targetPort: rpc }
