# Stands in for the official python image, with a folder of wheels in place of an index.
ARG DEBIAN
FROM ${DEBIAN}

COPY wheels /wheels
RUN printf '[global]\nno-index = true\nfind-links = /wheels\n' >/etc/pip.conf
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["python3"]
