# The `mtlcc` command. Build it from the root of the checkout:
#
#   docker build -f docker/Dockerfile -t mtlcc-keras:gpu .
#   docker build -f docker/Dockerfile --build-arg VARIANT=cpu -t mtlcc-keras:cpu .

# Any Debian or Ubuntu with Python 3.11 and its venv module. CUDA comes from wheels, and the driver from the host.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm
ARG VARIANT=gpu

FROM ${BASE_IMAGE} AS cpu
ENV MTLCC_REQUIRE_GPU=0

FROM ${BASE_IMAGE} AS gpu
ENV MTLCC_REQUIRE_GPU=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM ${VARIANT}
ARG VARIANT

# rasterio's wheel needs expat. As PID 1, tini lets SIGTERM terminate commands that have no handler for it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home mtlcc \
    && install --directory --owner mtlcc --group mtlcc /data \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY docker/requirements-${VARIANT}.txt /opt/requirements.txt
RUN pip install --no-cache-dir --no-deps --requirement /opt/requirements.txt

# TensorFlow opens the CUDA wheels' libraries by name, and XLA looks for ptxas on the path.
RUN find /opt/venv -type d -path "*/nvidia/*/lib" > /etc/ld.so.conf.d/cuda-wheels.conf \
    && ldconfig \
    && find /opt/venv -type f -path "*/nvidia/*/ptxas" -exec ln --symbolic --force {} /opt/venv/bin/ptxas \;

COPY . /opt/source
RUN pip install --no-cache-dir --no-deps --no-build-isolation /opt/source \
    && pip check \
    && rm -rf /opt/source

# With its home in /tmp, the image also works under any other user id and with a read-only root.
ENV HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["tini", "--", "mtlcc"]
CMD ["--help"]
