FROM python:3.13-slim
WORKDIR /srv
COPY write_logs.py /tmp/
RUN python /tmp/write_logs.py && rm /tmp/write_logs.py
