ARG PYTHON_IMAGE=python:3.13-slim
FROM ${PYTHON_IMAGE}

# The user is given by number, so that an orchestrator can tell that it is not root.
RUN useradd --uid 10001 --user-group --create-home farhand

# Farhand's environment stays off PATH: jobs get the image's own Python, and whatever is installed
# for them cannot break the worker.
COPY . /usr/src/farhand
RUN python3 -m venv /opt/farhand \
    && /opt/farhand/bin/pip install --no-cache-dir --disable-pip-version-check \
        --constraint /usr/src/farhand/constraints.txt /usr/src/farhand \
    && ln -s /opt/farhand/bin/farhand /usr/local/bin/farhand

USER 10001
WORKDIR /home/farhand
# No init is needed: the worker handles signals and reaps orphans.
ENTRYPOINT ["farhand"]
CMD ["worker"]
