#!/bin/bash
cat > /app/backup.sh <<'END'
#!/bin/bash
mkdir -p /backups && tar -czf "/backups/$2.tar.gz" -C "$1" .
END
chmod +x /app/backup.sh
