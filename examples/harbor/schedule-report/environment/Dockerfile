FROM debian:13
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends sudo procps
RUN useradd --create-home analyst && echo 'analyst ALL=NOPASSWD: ALL' > /etc/sudoers.d/analyst
WORKDIR /home/analyst
COPY --chown=analyst visits.json .
