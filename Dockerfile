ARG PYTHON_IMAGE=python:3.13-slim
FROM ${PYTHON_IMAGE}

# A workspace that is synced from a repository is a git checkout. The rest is for sandboxes and
# their images.
RUN for program in git bwrap skopeo umoci slirp4netns nft buildah; do command -v $program || { \
        apt-get update && apt-get install --yes --no-install-recommends \
            git bubblewrap skopeo umoci slirp4netns nftables buildah ca-certificates \
        && rm -rf /var/lib/apt/lists/*; exit; }; done

# The user is given by number, so that an orchestrator can tell that it is not root.
RUN useradd --uid 10001 --user-group --create-home farhand
# A new volume that is mounted here gets this folder's owner.
RUN install --directory --owner 10001 --group 10001 /var/lib/farhand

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
