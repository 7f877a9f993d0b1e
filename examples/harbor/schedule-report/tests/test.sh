#!/bin/bash
check() {
    [ "$(cat total)" = 42 ] && [ "$(stat -c %U total)" = analyst ] &&
        crontab -u analyst -l | grep visits && pgrep -u root cron
}
check && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
