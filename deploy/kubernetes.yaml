# The proxy as a sidecar of each vLLM, so that a forced answer finds its prefix in that server's
# cache. It needs Kubernetes 1.30, the image from the Dockerfile, and a key:
#   kubectl create secret generic thinkclock --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reasoner
spec:
  replicas: 2
  selector:
    matchLabels: {app: reasoner}
  template:
    metadata:
      labels: {app: reasoner}
    spec:
      # Longer than vLLM's wait below.
      terminationGracePeriodSeconds: 60
      containers:
        - name: thinkclock
          image: thinkclock:latest  # push it to your registry, and name it here
          args:
            # With the model named, it starts before vLLM has loaded.
            - --model=vllm:Qwen/Qwen3-8B
            - --base-url=http://127.0.0.1:8000/v1
            - --deadline=20s
            - --drain=10s
            - --log=requests.jsonl
          env:
            - name: THINKCLOCK_API_KEY
              valueFrom:
                secretKeyRef: {name: thinkclock, key: api-key}
          ports:
            - {name: http, containerPort: 8400}
          # On SIGTERM this fails at once, while requests are still served for the drain.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            # It uses one core at most. A limit on CPU would throttle it, and make replies late.
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: logs, mountPath: /data}

        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args:
            - Qwen/Qwen3-8B
            - --host=127.0.0.1
            - --reasoning-parser=qwen3
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --enable-prompt-tokens-details
          # It listens on loopback, so that nobody goes round the proxy. So its probe runs inside.
          readinessProbe:
            exec:
              command: [python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 5
          lifecycle:
            # It has to outlast the proxy's drain, and then the longest deadline.
            preStop:
              sleep: {seconds: 35}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: logs
          emptyDir: {}  # lost with the pod; ship the log, or use a volume that stays
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: reasoner
spec:
  # Replicas share no stored responses. For `previous_response_id`, add `sessionAffinity: ClientIP`.
  selector: {app: reasoner}
  ports:
    - {name: http, port: 8400, targetPort: http}
