# Build this from the repository's root: docker build -f deploy/Dockerfile -t memlease .
FROM python:3.12-bookworm AS build
# The CUDA bindings must match the major version of the node's driver. The daemon needs no CuPy.
ARG CUDA=13
COPY . /source
RUN python -m venv /opt/memlease \
    && /opt/memlease/bin/pip install --no-cache-dir /source "cuda-bindings==${CUDA}.*"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/memlease /opt/memlease
RUN useradd --uid 10001 --user-group --no-create-home memlease \
    && install -d -o memlease -g memlease -m 0750 /run/memlease /var/lib/memlease
ENV PATH=/opt/memlease/bin:$PATH \
    MEMLEASE_ADDRESS=/run/memlease \
    MEMLEASE_SWAP_DIR=/var/lib/memlease \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
HEALTHCHECK --timeout=15s --start-period=180s CMD ["memlease", "health"]
CMD ["memlease", "serve"]
