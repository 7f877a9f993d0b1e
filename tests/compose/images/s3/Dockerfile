# Stands in for SeaweedFS's own image: its first argument is a verb of `weed`, which is not root.
ARG DEBIAN
FROM ${DEBIAN}

COPY weed /usr/local/bin/
RUN install -d -o nobody /data
USER nobody
WORKDIR /data
ENTRYPOINT ["weed"]
