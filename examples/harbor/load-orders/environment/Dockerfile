FROM debian:13
ENV DEBIAN_FRONTEND=noninteractive
RUN useradd --create-home clerk
WORKDIR /app
COPY orders.csv .
