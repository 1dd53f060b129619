FROM python:3.13-slim
RUN mkdir -p /srv/site/hours && echo "Open from nine to five." > /srv/site/hours/index.html
