#!/bin/bash
page=$(python -c 'import urllib.request as web; print(web.urlopen("http://localhost:8000/hours/").read().decode())')
if [ "$page" = "Open from nine to five." ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
