# Laid over docker-compose.yml, so that the tests ask nothing of any registry or name server.
services:
  redis:
    pull_policy: never
  s3:
    pull_policy: never
    dns: 127.0.0.1
  set-store:
    build:
      network: none
    dns: 127.0.0.1
  worker:
    build:
      network: none
    # Docker passes on a name that it does not know, as `redis` is while that container is down.
    dns: 127.0.0.1
  sandbox-worker:
    dns: 127.0.0.1
  producer:
    dns: 127.0.0.1
