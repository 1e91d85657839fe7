# The proxy. For Claude or Gemini, add their extras: --build-arg EXTRAS=serve,anthropic
FROM python:3.12-slim

ARG EXTRAS=serve
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 10001 thinkclock \
    && install -d -o thinkclock /data

# Logs and state go here.
WORKDIR /data
USER 10001
EXPOSE 8400
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8400/ready')"]
# Off loopback it needs THINKCLOCK_API_KEY, which clients then send as their key.
ENTRYPOINT ["thinkclock", "serve", "--host", "0.0.0.0", "--port", "8400"]
