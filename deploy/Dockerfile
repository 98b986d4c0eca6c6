# docker build -f deploy/Dockerfile -t warmslot .
FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
RUN python3 -m venv /opt/warmslot
WORKDIR /source

# By default llama.cpp would use every instruction of the machine that builds the image.
# This stops at AVX2 on x86-64, and at the baseline on Arm.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF"
# Dependencies get a layer of their own, since llama.cpp takes minutes to compile.
COPY pyproject.toml .
RUN python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && /opt/warmslot/bin/pip install --no-cache-dir -r requirements.txt
COPY . .
RUN /opt/warmslot/bin/pip install --no-cache-dir --no-deps .

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/warmslot --create-home warmslot \
    && install -o warmslot -g warmslot -m 600 /dev/null /var/lib/warmslot/warmslot.toml
COPY --from=build /opt/warmslot /opt/warmslot

ENV PATH=/opt/warmslot/bin:$PATH \
    HF_HOME=/var/lib/warmslot/huggingface \
    WARMSLOT_CACHE_DIR=/var/lib/warmslot/cache \
    WARMSLOT_HOST=0.0.0.0 \
    WARMSLOT_PORT=8080
USER 10001
VOLUME /var/lib/warmslot
EXPOSE 8080
# The first start may download a model.
HEALTHCHECK --start-period=30m \
    CMD python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$WARMSLOT_PORT/health')"
ENTRYPOINT ["warmslot"]
CMD ["serve"]
