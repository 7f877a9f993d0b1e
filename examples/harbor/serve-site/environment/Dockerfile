FROM debian:13
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends nginx curl procps
RUN useradd editor && install -d -o editor -m 700 /srv/site \
    && su editor -c 'echo Open daily > /srv/site/index.html' \
    && sed -i 's|/var/www/html|/srv/site|' /etc/nginx/sites-available/default
WORKDIR /srv
