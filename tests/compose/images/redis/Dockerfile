# Stands in for the official redis image: it starts as root, in a /data that belongs to redis.
ARG DEBIAN
FROM ${DEBIAN}

COPY entrypoint /usr/local/bin/
RUN install -d -o redis -g redis /data
WORKDIR /data
ENTRYPOINT ["entrypoint"]
CMD ["redis-server"]
