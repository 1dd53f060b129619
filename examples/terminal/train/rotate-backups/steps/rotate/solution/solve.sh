#!/bin/bash
cat >> /app/backup.sh <<'END'
cd /backups && ls | sort | head -n "-$(cat /app/keep.txt)" | xargs -r -d '\n' rm --
END
