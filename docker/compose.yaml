# Milvus standalone, with its own etcd and local storage, and the search page. docs/deploying.md tells how to use it.
name: milvus-phh

services:
  owner:  # Milvus 3 runs as this user, and a new volume belongs to root
    image: busybox:1.37
    command: [chown, -R, "999:999", /var/lib/milvus]
    volumes: [milvus:/var/lib/milvus]

  milvus:
    image: milvusdb/milvus:v2.6.28
    command: [milvus, run, standalone]
    environment:
      DEPLOY_MODE: STANDALONE
      ETCD_USE_EMBED: "true"
      ETCD_DATA_DIR: /var/lib/milvus/etcd
      ETCD_CONFIG_PATH: /milvus/configs/embedEtcd.yaml
      COMMON_STORAGETYPE: local
    configs: [{ source: etcd, target: /milvus/configs/embedEtcd.yaml }]
    depends_on:
      owner: { condition: service_completed_successfully }
    security_opt: [seccomp:unconfined]
    volumes: [milvus:/var/lib/milvus]
    ports: ["127.0.0.1:19530:19530"]
    healthcheck:
      test: [CMD, curl, --fail, "http://localhost:9091/healthz"]
      interval: 10s
      timeout: 5s
      start_period: 90s
    restart: unless-stopped

  phh:
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [serve, --host, 0.0.0.0]
    environment:
      MILVUS_PHH_URI: http://milvus:19530
      MILVUS_PHH_API_TOKEN: ${MILVUS_PHH_API_TOKEN:?Set it to 16 or more random characters}
    volumes: [phh:/data, "${PHOTOS:?Set it to your folder of photos}:/photos:ro"]
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      milvus: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=4)"]
      interval: 10s
      timeout: 5s
      start_period: 30s
    restart: unless-stopped

configs:
  etcd:  # without compaction, it fills up and then refuses every write
    content: |
      quota-backend-bytes: 4294967296
      auto-compaction-mode: revision
      auto-compaction-retention: "1000"

volumes:
  milvus:
  phh:
