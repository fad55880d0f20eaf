# An agent whose only way out is a gateway, which holds its key. In this folder:
#   OPENAI_API_KEY=... CELL_TOKEN=$(openssl rand -hex 16) docker compose run --rm agent
name: cellgate

services:
  gateway:
    build: { context: ../.., dockerfile: deploy/Containerfile }
    command: [serve, --cells, /etc/cellgate/cells.toml, --api, "127.0.0.1:7070"]
    volumes:
      - ".:/etc/cellgate:ro"
      - "state:/var/lib/cellgate"
    secrets: [openai, cell-token]
    networks: [default, cell]
    cap_drop: [ALL]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7070/readyz"]
      interval: 2s
    stop_grace_period: 15s
    restart: unless-stopped

  agent:
    image: buildpack-deps:curl
    entrypoint: [sh, -ec, 'setup=$$(curl -fsS http://cellgate.internal/setup); eval "$$setup"; exec "$$@"', "-"]
    command: [curl, -fsS, "https://api.openai.com/v1/models"]
    environment:
      http_proxy: &proxy "http://agent:${CELL_TOKEN:?make one with openssl rand -hex 16}@gateway:3128"
      https_proxy: *proxy
      HTTP_PROXY: *proxy
      HTTPS_PROXY: *proxy
      NODE_USE_ENV_PROXY: "1"
    networks: [cell]
    depends_on:
      gateway: { condition: service_healthy }

networks:
  cell:
    internal: true
    # The host then has no address on this network, so its own services are out of reach too.
    driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }

secrets:
  openai: { environment: OPENAI_API_KEY }
  cell-token: { environment: CELL_TOKEN }

volumes:
  state:
