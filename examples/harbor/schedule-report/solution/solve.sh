#!/bin/bash
set -e
sudo apt-get install -y -qq --no-install-recommends jq cron
report="jq 'map(.visits) | add' visits.json > total"
sh -c "$report"
echo "@daily $report" | crontab -
sudo service cron start
