#!/bin/bash
set -e
apt-get update -qq
apt-get install -y -qq --no-install-recommends postgresql
service postgresql start
su postgres -c 'until pg_isready -q; do sleep 0.1; done; createuser clerk; createdb -O clerk shop'
su clerk -c "psql shop -c 'create table orders (item text, cents int)' -c '\copy orders from orders.csv csv'"
