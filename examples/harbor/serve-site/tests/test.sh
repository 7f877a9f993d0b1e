#!/bin/bash
check() {
    [ "$(curl -s localhost)" = "Open daily" ] && [ "$(stat -c %U /srv/site/index.html)" = editor ] &&
        pgrep -u www-data nginx
}
check && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
