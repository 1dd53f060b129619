#!/bin/bash
source /tests/back_up.sh
rm -rf /backups/*
echo 2 > /app/keep.txt
if back_up a && back_up b && back_up c && [ "$(cd /backups && echo *)" = "b.tar.gz c.tar.gz" ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
