#!/bin/bash
source /tests/back_up.sh
if back_up first; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
