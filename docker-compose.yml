# A fleet on one machine:
#
#     docker compose up --detach --scale worker=3
#     docker compose run --rm producer run -- hostname
#
# Or with workers that put every job in a sandbox:
#
#     docker compose up --detach --scale sandbox-worker=3 sandbox-worker
#
# Whoever has the password can run commands on the workers, and the default is for development
# only. Set FARHAND_REDIS_PASSWORD to one that fits in a URL as it is: `openssl rand -hex 24`.
# Set FARHAND_S3_SECRET to another, since it opens every job's files and output.

x-farhand: &farhand
  image: ${FARHAND_IMAGE:-farhand}
  # Built here. An image of that name in a registry would be someone else's.
  pull_policy: never
  build:
    context: .
    args:
      PYTHON_IMAGE: ${FARHAND_PYTHON_IMAGE:-python:3.13-slim}
  # Jobs inherit their worker's variables, but for FARHAND_* and any that holds the password.
  environment: &variables
    FARHAND_URL: redis://:${FARHAND_REDIS_PASSWORD:-farhand-dev}@redis:6379
    FARHAND_AWS_ENDPOINT_URL: http://s3:8333
    FARHAND_AWS_ACCESS_KEY_ID: farhand
    FARHAND_AWS_SECRET_ACCESS_KEY: ${FARHAND_S3_SECRET:-farhand-dev-s3}
  depends_on:
    redis:
      condition: service_healthy
    set-store:
      condition: service_completed_successfully
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  redis:
    image: ${FARHAND_REDIS_IMAGE:-redis:8}
    # The official image gives up root only if the first word is redis-server, so use no shell.
    command:
      - redis-server
      - --requirepass
      - ${FARHAND_REDIS_PASSWORD:-farhand-dev}
      - --dir
      - /data
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${FARHAND_REDIS_PASSWORD:-farhand-dev}
    healthcheck:
      # redis-cli can exit with 0 when the answer is an error, such as LOADING or NOAUTH.
      test: [CMD-SHELL, "redis-cli ping | grep -qx PONG"]
      interval: 2s
      timeout: 5s
      retries: 5
      # Replaying a long append-only file takes a while.
      start_period: 5m
    ports:
      # Not 6379, which a Redis on the host may have.
      - 127.0.0.1:${FARHAND_REDIS_PORT:-16379}:6379
    volumes:
      - redis-data:/data
    restart: unless-stopped

  s3:
    image: ${FARHAND_S3_IMAGE:-chrislusf/seaweedfs:4.18}
    command:
      - server
      - -dir=/data
      # Its other services ask for no login, so only S3 listens beyond this container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -master.volumeSizeLimitMB=1024
      - -master.telemetry=false
      # These two and the last variable shorten its start.
      - -master.raftHashicorp
      - -master.electionTimeout=1s
    environment:
      AWS_ACCESS_KEY_ID: farhand
      AWS_SECRET_ACCESS_KEY: ${FARHAND_S3_SECRET:-farhand-dev-s3}
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
    ports:
      - 127.0.0.1:${FARHAND_S3_PORT:-18333}:8333
    volumes:
      - s3-data:/data
    restart: unless-stopped

  # Runs once for each `up`. SeaweedFS makes the bucket at the first write.
  set-store:
    <<: *farhand
    command: [store, set, "s3://farhand"]
    environment:
      <<: *variables
      FARHAND_STORE_TIMEOUT: 90s # It waits for S3 to start.
    depends_on:
      redis:
        condition: service_healthy
      s3:
        condition: service_started

  worker: &worker
    <<: *farhand
    # The worker is root and its jobs are `farhand`, so they can neither read its password nor kill
    # it. It needs these to start them, stop them, keep their files and see what they wait for.
    user: root
    cap_add: [SETUID, SETGID, KILL, CHOWN, DAC_OVERRIDE, FOWNER, SYS_PTRACE]
    command:
      - worker
      - --run-as=farhand
      - --slots=${FARHAND_SLOTS:-4}
      - --data=/var/lib/farhand
      - --lease=${FARHAND_LEASE:-30s}
      - --drain-timeout=${FARHAND_DRAIN_TIMEOUT:-5m}
    volumes:
      # Workspaces. Each worker locks a folder of its own there, and a new container takes a free one.
      - worker-data:/var/lib/farhand
    # Compose adds up the parts of a duration, so this is the drain timeout plus 30 s, in which the
    # worker ends the jobs that remain and reports them.
    stop_grace_period: ${FARHAND_DRAIN_TIMEOUT:-5m}30s
    # A drained worker exits with 0, and stays down.
    restart: on-failure

  sandbox-worker:
    <<: *worker
    # The profile keeps it out of an `up` that does not name it.
    profiles: [sandbox]
    command:
      - worker
      - --require-sandbox
      - --run-as=farhand
      - --slots=${FARHAND_SLOTS:-4}
      - --data=/var/lib/farhand
      - --lease=${FARHAND_LEASE:-30s}
      - --drain-timeout=${FARHAND_DRAIN_TIMEOUT:-5m}
    # With SETFCAP too, root can give an image a range of uids. No job has any of these.
    cap_add: [SETUID, SETGID, KILL, CHOWN, DAC_OVERRIDE, FOWNER, SYS_PTRACE, SETFCAP]
    # For --network public.
    devices: [/dev/net/tun]
    # Docker's defaults keep bubblewrap from making namespaces (seccomp), from mounting in them
    # (AppArmor) and from mounting /proc (systempaths). no-new-privileges would break sudo in images.
    security_opt:
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
      # From Docker 28 on, FARHAND_CGROUPS=writable-cgroups=true lets it enforce limits with cgroups.
      - ${FARHAND_CGROUPS:-label=disable}
    volumes:
      # Not the other workers' volume, where a job without a sandbox could reach these workspaces.
      - sandbox-worker-data:/var/lib/farhand

  producer:
    <<: *farhand
    # The profile keeps it out of `up`; `run` starts it all the same.
    profiles: [producer]
    command: [--help]

volumes:
  redis-data:
  s3-data:
  worker-data:
  sandbox-worker-data:
