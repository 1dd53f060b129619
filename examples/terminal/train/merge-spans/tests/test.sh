#!/bin/bash
chmod 700 /tests /logs/verifier
if pytest -q /tests/check_spans.py; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
