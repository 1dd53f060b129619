FROM python:3.13-slim
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
WORKDIR /app
COPY requirements.txt .
RUN pip install -r requirements.txt
COPY ledger ledger
RUN useradd --create-home --uid 1000 ledger
USER ledger
EXPOSE 18765
CMD ["python", "-m", "ledger.server"]
