#!/bin/bash
sed -i -e '/spans.sort()/d' -e 's/in spans:/in sorted(spans):/' -e 's/start < /start <= /' \
  -e 's/\[0\], end)/[0], max(merged[-1][1], end))/' /app/spans.py
