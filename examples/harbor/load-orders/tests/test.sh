#!/bin/bash
check() {
    [ "$(su clerk -c "psql shop -Atc 'select sum(cents) from orders'")" = 1250 ]
}
check && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
