#!/bin/bash
if diff /tests/expected.txt /srv/errors.txt; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
