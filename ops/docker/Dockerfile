# From the repository's root: docker build -f ops/docker/Dockerfile -t tacl .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY tacl tacl
COPY daemon daemon
COPY workers workers
COPY ops/tacl_ops ops/tacl_ops
RUN python -m venv /opt/tacl && /opt/tacl/bin/pip install --no-cache-dir ".[s3,parquet,delta,sql,kubernetes]"

FROM python:3.11-slim
COPY --from=build /opt/tacl /opt/tacl
COPY ops/docker/entrypoint /opt/tacl/entrypoint
ENV PATH=/opt/tacl/bin:$PATH TACL_CONFIG=/etc/tacl/tacl.toml HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Compiled for any processor of this architecture, since the image may run on another than built it.
RUN NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/tacl/compiled python -c "import tacl.planner; tacl.planner.warm_up()" \
    && chmod -R a+rX /opt/tacl/compiled
RUN useradd --uid 10001 --home-dir /tmp tacl && install -d -o tacl /var/lib/tacl/models /var/lib/tacl/scratch
USER 10001
EXPOSE 9465
ENTRYPOINT ["/opt/tacl/entrypoint"]
CMD ["--help"]
