#!/bin/bash
python -m http.server --directory /srv/site 8000 &
until (: < /dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done
