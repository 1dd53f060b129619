FROM python:3.13-slim
RUN pip install --no-cache-dir pytest==8.4.1 && useradd --create-home developer
COPY --chown=developer app /app
WORKDIR /app
