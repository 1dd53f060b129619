#!/bin/bash
# The model never sees this folder. Write a reward whatever happens: without one, the episode is masked.
if [ "$(cat /app/answer.txt)" = /data/old/.cache/c ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
