FROM python:3.13-slim
RUN mkdir -p /data/new /data/old/.cache && seq 100 > /data/new/a && seq 900 > /data/old/b && seq 5000 > /data/old/.cache/c
WORKDIR /app
