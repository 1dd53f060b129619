#!/bin/bash
zcat -f /srv/logs/* | cut -d' ' -f2,3 | sed -n 's/^ERROR //p' | sort | uniq -c | sort -rn |
  while read -r count component; do echo "$component $count"; done > /srv/errors.txt
