# The proxy in front of vLLM, on one NVIDIA GPU:
#   THINKCLOCK_API_KEY=... docker compose -f deploy/compose.yaml up
services:
  vllm:
    image: vllm/vllm-openai:v0.32.0
    command:
      - Qwen/Qwen3-8B
      - --reasoning-parser=qwen3
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      - --enable-prompt-tokens-details
    ipc: host
    gpus: all
    volumes:
      - models:/root/.cache/huggingface
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 20m

  thinkclock:
    build: ..
    command:
      - --base-url=http://vllm:8000/v1
      - --deadline=20s
      - --log=requests.jsonl
    environment:
      THINKCLOCK_API_KEY: ${THINKCLOCK_API_KEY:?Set a key for clients to send}
    ports:
      - 127.0.0.1:8400:8400
    volumes:
      - logs:/data
    depends_on:
      vllm:
        condition: service_healthy
    # Time to drain, and for the longest deadline.
    stop_grace_period: 40s

volumes:
  models:
  logs:
